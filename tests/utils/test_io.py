import os
from pathlib import Path

import pytest
import torch

from lightning_adv.utils.io import (
    append_to_stem,
    atomic_write,
    check_archive_complete,
    check_writable,
    read_bytes,
    read_json,
    resolve_path,
    write_text,
)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="requires named pipes")
def test_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        check_writable("pipe")
        write_text("pipe", "report")
        assert reader.read() == b"report"
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("directory", ["new/directory", "memory://io-test"])
def test_failed_write_keeps_previous_content(directory):
    path = f"{directory}/report[1].json"
    check_writable(path)
    write_text(path, "previous")

    def write_partially():
        with atomic_write(path) as file:
            file.write(b"partial")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_partially()
    filesystem, name = resolve_path(directory)
    assert read_bytes(path) == b"previous"
    assert len(filesystem.ls(name)) == 1


def test_check_writable_rejects_directory(tmp_path):
    with pytest.raises(IsADirectoryError, match="file name"):
        check_writable(tmp_path)


@pytest.mark.parametrize("depth", [100, 500_000])
def test_read_json_rejects_deep_nesting(depth):
    Path("deep.json").write_text("[" * depth + "]" * depth)
    with pytest.raises(ValueError, match=r"deep\.json.*nested too deeply"):
        read_json("deep.json")


def test_append_to_stem_keeps_url():
    assert append_to_stem("s3://my.bucket/report.json", "-l2") == "s3://my.bucket/report-l2.json"
    assert append_to_stem("s3://my.bucket/report", "-l2") == "s3://my.bucket/report-l2"


@pytest.mark.parametrize("size", [0, 2, 500, -1])
def test_truncated_checkpoint_is_detected(size):
    torch.save(torch.zeros(100), "model.ckpt")
    check_archive_complete("model.ckpt")
    Path("model.ckpt").write_bytes(Path("model.ckpt").read_bytes()[:size])
    with pytest.raises(ValueError, match=r"model\.ckpt is truncated"):
        check_archive_complete("model.ckpt")
