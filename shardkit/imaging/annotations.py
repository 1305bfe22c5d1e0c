"""What a program does to all that lies on its picture: through its view, padding and warps."""

from collections.abc import Sequence

import numpy as np

from shardkit.imaging.augment.operations import FIXED_ONE
from shardkit.imaging.augment.programs import LAYOUTS, Code, operations_of, program_type
from shardkit.imaging.augment.run import warp_matrix


def only_geometry(programs: np.ndarray) -> np.ndarray:
    """Without their colour steps and erasing."""
    operations = programs["operations"]
    moves = (operations["code"] == Code.WARP) | (operations["code"] == Code.PAD)
    kept = np.zeros(len(programs), program_type(int(moves.sum(axis=1).max(initial=0))))
    kept["view"], kept["filter"] = programs["view"], programs["filter"]
    kept["operations"][moves.nonzero()[0], (moves.cumsum(axis=1) - 1)[moves]] = operations[moves]
    return kept


def cut_to_fit(views: Sequence[np.ndarray]) -> np.ndarray:
    """The part of each picture that its programs, one in each of `views`, need: N,2,2 starts and
    ends of its rows and columns. They are changed to apply to that part."""
    parts = np.empty((len(views[0]), 2, 2), np.int64)
    for side, name in enumerate("yx"):
        axes = [programs["view"][name] for programs in views]
        for axis in axes:  # without a filter, what is not kept is not needed
            first, end = (
                axis["shift"].clip(0),
                np.minimum(axis["shift"] + axis["size"], axis["scaled"]),
            )
            plain = axis["length"] == axis["scaled"]
            axis["start"] += first * plain
            axis["shift"] -= first * plain
            axis["length"][plain] = axis["scaled"][plain] = (end - first)[plain]
        parts[:, side, 0] = np.min([axis["start"] for axis in axes], axis=0)
        parts[:, side, 1] = np.max([axis["start"] + axis["length"] for axis in axes], axis=0)
        for axis in axes:
            axis["start"] -= parts[:, side, 0]
    return parts


def move_boxes(boxes: np.ndarray, program: np.void) -> np.ndarray:
    """K,4 as x1, y1, x2, y2. A warped box is the one around its corners. All are clipped, so that
    one which has left the picture has no area."""
    view = program["view"]
    start, length, scaled, shift, size = np.array([view["x"].tolist(), view["y"].tolist()]).T
    corners = (boxes.reshape(-1, 2, 2).astype(np.float64) - start).clip(0, length)
    corners = (corners * scaled / length - shift).clip(0, size)
    if view["flip"]:
        corners[:, :, 0] = size[0] - corners[:, ::-1, 0]
    for warp in operations_of(program):
        if warp["code"] == Code.WARP:
            backwards, gone = np.reshape(warp_matrix(warp), (2, 3)), _are_flat(corners)
            four = corners.reshape(-1, 4)[:, [[0, 1], [2, 1], [0, 3], [2, 3]]]
            moved = (four - backwards[:, 2]) @ np.linalg.pinv(backwards[:, :2]).T
            corners = np.stack([moved.min(axis=1), moved.max(axis=1)], axis=1).clip(0, size)
            corners[gone] = 0
    return corners.reshape(-1, 4).astype(np.float32)


def _are_flat(corners: np.ndarray) -> np.ndarray:
    return np.asarray((corners[:, 1] <= corners[:, 0]).any(axis=1))


def crop_boxes(programs: np.ndarray, stored: np.ndarray, original: np.ndarray) -> np.ndarray:
    """Each view's top, left, height and width in its original's pixels, padding included."""
    boxes = np.empty((2, 2, len(programs)))
    for side, name in enumerate("yx"):
        axis, zoom = programs["view"][name], original[:, side] / stored[:, side]
        pixel = axis["length"] / axis["scaled"]
        boxes[:, side] = zoom * [axis["start"] + axis["shift"] * pixel, axis["size"] * pixel]
    return np.ascontiguousarray(boxes.reshape(4, -1).T, np.float32)


def matrices(programs: np.ndarray, stored: np.ndarray, original: np.ndarray) -> np.ndarray:
    """N,3,3: from a point (x, y, 1) of each original to its place in the view."""
    found = np.tile(np.eye(3), (len(programs), 1, 1))
    for row, name in enumerate("xy"):
        axis = programs["view"][name]
        zoom = axis["scaled"] / axis["length"]
        found[:, row, row] = zoom * stored[:, 1 - row] / original[:, 1 - row]
        found[:, row, 2] = -zoom * axis["start"] - axis["shift"]
    flipped = programs["view"]["flip"] == 1
    found[flipped, 0] *= -1
    found[flipped, 0, 2] += programs["view"]["x"]["size"][flipped]
    warps = programs["operations"].view(LAYOUTS[Code.WARP])
    for row, place in np.argwhere(warps["code"] == Code.WARP).tolist():
        backwards = np.reshape(warp_matrix(warps[row, place]), (2, 3))
        forwards = np.eye(3)
        forwards[:2, :2] = np.linalg.pinv(backwards[:, :2])
        forwards[:2, 2] = -forwards[:2, :2] @ backwards[:, 2]
        found[row] = forwards @ found[row]
    return found.astype(np.float32)


def are_flipped(programs: np.ndarray) -> np.ndarray:
    """Whether left and right were swapped: by the view, or by a warp that does only that."""
    warps = programs["operations"].view(LAYOUTS[Code.WARP])
    mirrors = (warps["code"] == Code.WARP) & (warps["xy"] == 0) & (warps["yx"] == 0)
    mirrors &= (warps["xx"] == -FIXED_ONE) & (warps["yy"] == FIXED_ONE)
    return np.asarray((programs["view"]["flip"] + mirrors.sum(axis=1)) % 2 == 1)
