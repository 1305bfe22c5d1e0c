"""What a new dataset's twins must be like. That is settled first, so an odd one is a bad file."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from shardkit.errors import ShardkitError
from shardkit.format.paired import Paired, stored_twin, twin_name
from shardkit.imaging.paired import stored_form
from shardkit.packing.resize import ResizeSettings, convert
from shardkit.packing.runs import Notes
from shardkit.sources.base import Item
from shardkit.text import lines

_ENOUGH = 5  # examples that agree


def usual_forms(examples: Iterable[Item], settings: ResizeSettings) -> list[Paired]:
    """The commonest for each name. Grey ones among colour photos count as those."""
    seen, notes = defaultdict[str, Counter[Paired]](Counter), Notes()
    for example in examples:
        for item, (_, _, image, fields) in convert([example], settings, notes):
            for name in filter(None, map(twin_name, item.annotations)):
                data = stored_twin(fields, name)
                seen[name][stored_form(name, data, image.height, image.width)] += 1
        if seen and all(max(forms.values()) >= _ENOUGH for forms in seen.values()):
            break
    if not seen:
        reasons = (f"  {skip.name}: {skip.reason}" for skip in notes.skips[:3])
        raise ShardkitError(
            lines(
                "None of the first images can be packed with its paired pictures. Those must have "
                "its size, or a whole multiple: of two sizes, the smaller is SOURCE.",
                *reasons,
            )
        )
    usual = []
    for _, forms in sorted(seen.items()):
        form = max(forms, key=forms.__getitem__)
        in_colour = replace(form, channels=3)
        usual.append(in_colour if form.channels == 1 and in_colour in forms else form)
    return usual
