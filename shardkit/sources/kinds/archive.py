"""Images in a zip or a tar, or in several. Tars that look like WebDataset's are read as such."""

import re
from collections.abc import Sequence
from dataclasses import replace

from shardkit.sources import names, packed
from shardkit.sources.base import Detected, SourceOptions, spread
from shardkit.sources.kinds import Found, webdataset
from shardkit.sources.kinds.folder import open_tree
from shardkit.sources.paths import open_file
from shardkit.sources.rules.members import have_labels, look_like_samples
from shardkit.sources.volumes import Member
from shardkit.sources.volumes.folder import path_of
from shardkit.sources.volumes.nested import join_archives, list_archive
from shardkit.sources.volumes.tar import is_tar


def open_files(found: Found, options: SourceOptions) -> Detected:
    files = found.files
    has_paths = re.search("[/*]", "".join(options.overlays.values()))
    by_name = options.labels or options.boxes or has_paths
    may_be_shards = not options.kind and not by_name and all(map(_is_tar, spread(files, 8)))
    if may_be_shards and _are_shards(files, options):
        return webdataset.open_files(found, options)
    if len(files) > 1:
        tree, holder = join_archives(found.tree, files, options.encoding), "archives"
    else:
        tree = list_archive(files[0], options.encoding)
        holder = "a zip archive" if names.extension(files[0].name) == "zip" else "an archive"
    # The whole listing shows labels that the first files did not.
    outermost = (not getattr(member.volume, "offset", 0) for member in tree.members)
    if may_be_shards and have_labels(tree.members.where(outermost)):
        return webdataset.open_files(found, options)
    return open_tree(replace(found, tree=tree), options, holder)


def _is_tar(file: Member) -> bool:
    with open_file(path_of(file)) as stream:
        head = stream.read(512)
    return is_tar(head) or head == bytes(512)  # without members


def _are_shards(files: Sequence[Member], options: SourceOptions) -> bool:
    stems = [names.base_name(names.archive_stem(file.name)) for file in files]
    if all(map(names.WORDNET_ID.fullmatch, stems)):
        return False
    if options.image_column or options.label_column or packed.is_packed(path_of(files[0])):
        return True
    numbered = len(files) > 1 and all(re.search(r"\d{3}", stem) for stem in stems)
    seen = [members for members in webdataset.glances(files) if members]
    return bool(seen) and (look_like_samples(seen[0], numbered) or any(map(have_labels, seen)))
