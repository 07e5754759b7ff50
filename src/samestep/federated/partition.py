"""Which client gets which of a data set's members."""

import unicodedata
from pathlib import Path

import numpy as np

from samestep.errors import UserError
from samestep.federated.settings import FederationSettings
from samestep.system.csv_rows import read_rows
from samestep.system.devices.seeding import generator

DEFAULT_CLIENTS = 10


def client_count(settings: FederationSettings, member_name: str) -> int:
    if settings.files is not None:
        count, source = len(settings.files), "federation.files"
    elif settings.partition == "file":
        source = str(settings.partition_file)
        count = len({cells[1] for _, cells in _assignments(Path(source), member_name)})
    else:
        return settings.clients or DEFAULT_CLIENTS
    if settings.clients not in (None, count):
        raise UserError(f"federation.clients={settings.clients}, but {source} has {count}. Leave it out.")
    return count


def partition(
    members: list[str], settings: FederationSettings, seed: int, member_name: str
) -> list[list[int]]:
    """Each client's positions in `members`. Sizes differ by one at most, unless a file decides."""
    count, path = client_count(settings, member_name), Path(str(settings.partition_file))
    if settings.partition == "file":
        return assigned(members, path, member_name)
    if count > len(members):
        raise UserError(
            f"federation.clients={count} is more than the {len(members)} {member_name}s. Lower it."
        )
    order = np.arange(len(members))
    if settings.partition == "random":
        order = generator(seed, "partition").permutation(order)
    elif settings.partition == "graph":
        order = grow_regions(read_graph(members, path), [len(part) for part in np.array_split(order, count)])
    return [sorted(part.tolist()) for part in np.array_split(order, count)]


def grow_regions(links: np.ndarray, sizes: list[int]) -> np.ndarray:
    """The nodes, region by region. Each starts at the graph's edge and takes in its closest neighbour.

    Unlike a spectral cut this is the same on every machine, also for a graph in several pieces.
    """
    free, outside = np.ones(len(links), bool), links.sum(axis=1)
    order = []
    for size in sizes:
        inside = np.zeros(len(links))
        for _ in range(size):
            candidates = free & (inside > 0) if inside[free].any() else free
            node = int(np.where(candidates, inside - outside, -np.inf).argmax())
            order.append(node)
            free[node] = False
            inside += links[node]
            outside -= links[node]
    return np.array(order)


def read_graph(members: list[str], path: Path) -> np.ndarray:
    """Symmetric link weights, from a square matrix in the members' order or from from,to[,distance] rows."""
    count = len(members)
    try:
        if path.suffix == ".npy":
            links = np.load(path, allow_pickle=False).astype(np.float64)
        else:
            rows = [cells for _, cells in read_rows(path, "federation.partition_file")]
            square = len(rows) == count and all(len(cells) == count for cells in rows)
            links = np.array(rows, np.float64) if square else _from_edges(members, rows, path)
    except (OSError, ValueError, EOFError) as error:
        reason = "it holds pickled objects" if "pickle" in str(error) else error
        raise UserError(f"Cannot read the graph in federation.partition_file={path}: {reason}") from None
    if links.shape != (count, count) or not (np.isfinite(links) & (links >= 0)).all():
        raise UserError(f"The graph in {path} must be {count} x {count} weights of 0 or more.")
    links = np.maximum(links, links.T)
    np.fill_diagonal(links, 0)
    if not links.any():
        raise UserError(f"{path} links none of the data's ids, which begin {members[:3]}. Check its own.")
    return links


def _from_edges(members: list[str], rows: list[list[str]], path: Path) -> np.ndarray:
    if not rows or any(len(cells) not in (2, 3) or len(cells) != len(rows[0]) for cells in rows):
        raise ValueError(f"expected {len(members)} x {len(members)} numbers, or rows of from,to,distance.")
    # The edges may use other ids, which a text file beside them then lists in the members' order.
    ids = path.with_suffix(".txt")
    names = ids.read_text().split() if ids.is_file() and ids != path else []
    names = names if len(names) == len(members) else members
    positions = {name: position for position, name in enumerate(names)}
    edges = [cells for cells in rows if cells[0] in positions and cells[1] in positions]
    weights = np.ones(len(edges))
    if edges and len(edges[0]) == 3:
        distances = np.array([cells[2].replace(",", ".") for cells in edges], np.float64)
        weights = np.exp(-np.square(distances / (distances.std() or np.inf))).round(6) + 1e-6
    links = np.zeros((len(members), len(members)))
    links[[positions[cells[0]] for cells in edges], [positions[cells[1]] for cells in edges]] = weights
    return links


def assigned(members: list[str], path: Path, member_name: str) -> list[list[int]]:
    positions = {name: position for position, name in enumerate(members)}
    parts: dict[str, list[int]] = {}
    for line, (member, client) in _assignments(path, member_name):
        if member not in positions:
            raise UserError(f"{path}, line {line}: {member!r} is listed twice, or is not in the data.")
        parts.setdefault(client, []).append(positions.pop(member))
    if positions:
        raise UserError(
            f"{path} gives no client to {next(iter(positions))!r} ({len(positions)} in all). Add them."
        )
    return [sorted(parts[client]) for client in sorted(parts, key=lambda name: (len(name), name))]


def _assignments(path: Path, member_name: str) -> list[tuple[int, list[str]]]:
    """Each row's line, with its member and its client. Beside `client`, a lone heading may be any word."""
    columns: list[int] = []
    spellings: dict[str, str] = {}
    rows = []
    for line, cells in read_rows(path, "federation.partition_file"):
        if not columns:
            headings = [cell.lower() for cell in cells]
            others = [member_name] if member_name in headings else list(set(headings) - {"client", ""})
            if "client" in headings and len(others) == 1:
                columns = [headings.index(others[0]), headings.index("client")]
            continue
        member, client = (cells[column] if column < len(cells) else "" for column in columns)
        if not member or not client:
            raise UserError(f"{path}, line {line} needs a {member_name}'s id and its client's name.")
        alike = spellings.setdefault(unicodedata.normalize("NFKC", client).casefold().rstrip("."), client)
        if alike != client:
            raise UserError(f"{path}, line {line}: is {client!r} the client {alike!r}? Spell both alike.")
        rows.append((line, [member, client]))
    if not rows:
        raise UserError(
            f"{path} needs the header {member_name},client and then a row for each {member_name}."
        )
    return rows
