{
 "configs": [
  {
   "config_name": "default",
   "data_files": [
    {
     "split": "train",
     "path": [
      "train/shard-000000.tar",
      "train/shard-000001.tar"
     ]
    },
    {
     "split": "validation",
     "path": [
      "val/shard-000000.tar"
     ]
    },
    {
     "split": "test",
     "path": [
      "test/shard-000000.tar"
     ]
    }
   ]
  }
 ]
}
