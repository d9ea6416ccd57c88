import os
import stat
import threading

import pytest

import meshsim as ms
from meshsim.cli import main
from meshsim.support.files import read_json, write_atomically

resource = pytest.importorskip("resource")


def test_a_file_keeps_its_mode_and_may_have_a_long_name(tmp_path):
    path = tmp_path / ("n" * 250)
    path.write_text("old")
    path.chmod(0o600)
    write_atomically(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)
    assert list(tmp_path.iterdir()) == [path]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=write_atomically, args=(pipe, "through"))
    writer.start()
    assert pipe.read_text() == "through"
    writer.join()
    assert pipe.is_fifo()


def plot(path):
    with pytest.raises(SystemExit) as stop:
        main(["collective", "all_reduce", "-e", "4K", "--plot", str(path)])
    if stop.value.code:
        raise OSError("it failed")


def animate(path):
    ms.viz.animate(ms.schedule("all_gather", "ring", 2)).save(path, dpi=60)


@pytest.mark.slow
@pytest.mark.parametrize(("write", "name"), [(plot, "a.png"), (animate, "a.gif")])
def test_a_picture_that_does_not_fit_the_disk_leaves_the_old_one(tmp_path, capsys, write, name):
    write(path := tmp_path / name)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large|it failed"):
            write(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]


def test_numbers_too_large_to_read(tmp_path):
    (tmp_path / "a.json").write_text("9" * 5000)
    with pytest.raises(ms.FormatError, match="too many digits"):
        read_json(tmp_path / "a.json", 10**4)
    for parse in (ms.units.parse_time, ms.units.parse_size, ms.units.parse_bandwidth):
        for number in (10**400, -(10**5000)):
            with pytest.raises(ms.FormatError, match="too large"):
                parse(number)
