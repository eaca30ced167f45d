"""What a case would spend on the samples of another, so that batches of any size compare."""

from epochbench.analysis.scaling import Cell, speedup


def epoch_seconds(cell: Cell, like: Cell) -> float:
    return (like.row.epoch_seconds or 0) / speedup(cell.row, like.row)


def device_hours(cell: Cell, like: Cell) -> float:
    return cell.devices * epoch_seconds(cell, like) / 3600


def energy_wh(cell: Cell, like: Cell) -> float | None:
    """Over all of the other's epochs."""
    energy, seconds = cell.row.info.energy_wh, cell.row.total_seconds
    if energy is None or not seconds:
        return None
    return energy / seconds * epoch_seconds(cell, like) * (like.row.info.epochs or 1)
