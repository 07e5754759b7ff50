import numpy as np
import pytest

from samestep.errors import UserError
from samestep.federated.partition import partition
from samestep.federated.settings import FederationSettings

NAMES = [f"s{number}" for number in range(12)]
ROADS = np.random.default_rng(0).permutation(12).reshape(3, 4)  # three separate roads of four sensors
EDGES = [(int(road[k]), int(road[k + 1])) for road in ROADS for k in range(3)]


def split(members, seed=0, **settings):
    return partition(members, FederationSettings(rounds=1, **settings), seed, "sensor")


@pytest.mark.parametrize("kind", ["blocks", "random"])
def test_every_sensor_has_one_client_and_remainders_are_kept(kind):
    parts = split(list(map(str, range(307))), partition=kind)
    assert list(map(len, parts)) == [31] * 7 + [30] * 3
    joined = [place for part in parts for place in part]
    assert sorted(joined) == list(range(307)) and (joined == sorted(joined)) == (kind == "blocks")


def test_a_random_partition_follows_from_the_seed():
    first, again, other = (split(NAMES, seed, clients=3, partition="random") for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("form", ["matrix", "npy", "edges", "stations"])
def test_a_graph_partition_keeps_roads_together(form, tmp_path):
    path, matrix = tmp_path / ("graph.npy" if form == "npy" else "graph.csv"), np.eye(12)
    matrix[tuple(zip(*EDGES, strict=True))] = 0.5
    if form == "npy":
        np.save(path, matrix)
    elif form == "matrix":
        np.savetxt(path, matrix, delimiter=",")
    elif form == "edges":
        path.write_text(
            "\ufefffrom;to;cost\ns1;elsewhere;1\n" + "".join(f"s{a};s{b};{a + 3},5\n" for a, b in EDGES)
        )
    else:
        path.write_text(
            "from,to,distance\r\r\n" + "".join(f"{900 - a},{900 - b},1.5\r\r\n" for a, b in EDGES)
        )
        path.with_suffix(".txt").write_text("\n".join(str(900 - place) for place in range(12)))
    parts = split(NAMES, clients=3, partition="graph", partition_file=path)
    assert sorted(parts) == sorted(np.sort(ROADS).tolist())


def test_a_graph_partition_of_a_real_network_cuts_few_links(shared):
    path = shared / "data/los_loop/los_adj.csv"
    links = np.loadtxt(path, delimiter=",") * (1 - np.eye(207))

    def kept(**settings):
        return sum(links[np.ix_(part, part)].sum() for part in split(list(map(str, range(207))), **settings))

    assert kept(partition="graph", partition_file=path) > 0.6 * links.sum() > 3 * kept(partition="blocks")


def test_a_file_assigns_sensors_to_named_clients(tmp_path):
    (path := tmp_path / "clients.csv").write_text(
        "Districts\nClient;Sensor;\n10;b;x\n\n9; c;\n10;a;\n", "utf-16"
    )
    assert split(["a", "b", "c"], partition="file", partition_file=path) == [[2], [0, 1]]


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("file", "sensor,client\na,1\nb,2\n", "no client to 'c'"),
        ("file", "sensor,client\na,1\nb,2\na,2\n", "line 4: 'a' is listed twice"),
        ("file", "sensor,client\na,1\nb\nc,2\n", "line 3"),
        ("file", "sensor,client\na,north\nb,south\nc,North\n", "line 4: is 'North' the client 'north'"),
        ("file", "a,1\nb,2\nc,2\n", "header sensor,client"),
        ("graph", "from,to\n0,1\n", "links none"),
        ("graph", "0,1,0,0\n1,0,0,0\n", "expected 3 x 3"),
        ("graph", "0,1,0\n1,0,-1\n0,0,0\n", "weights of 0 or more"),
        ("graph", "", "Cannot read"),
    ],
)
def test_a_wrong_file_is_a_message(kind, text, message, tmp_path):
    (path := tmp_path / "parts.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        split(["a", "b", "c"], clients=2, partition=kind, partition_file=path)
