{
 "configs": [
  {
   "config_name": "default",
   "data_files": [
    {
     "split": "train",
     "path": [
      "shard-000000.tar"
     ]
    }
   ]
  }
 ]
}
