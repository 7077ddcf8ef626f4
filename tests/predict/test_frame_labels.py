from pathlib import Path

import pytest

from tipi.common.errors import TipiError
from tipi.data.frame_labels import frame_labels_for


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, videos=("a.mp4",), note=pytest.fail):
    Path("l.csv").write_text(text, "utf-8")
    return frame_labels_for(list(map(Path, videos)), Path("l.csv"), note)


def spelled(frames):
    return "".join(frames.label(index) or "-" for index in range(6))


@pytest.mark.parametrize(
    "text",
    [
        "frame,label\n1,x\n2,x\n3,\n4,y\n",
        "start,end,label\n4,4,y\n1,2,x\n",
        "\ufeffShift 2;;\r\nLabel;Last frame;First frame\r\nx;2;1\r\ny;4;4\r\n",
        ",frame,state\n0,1.0,x\n1,2.0,x\n2,4.0,y\n",
        "file\tstart\tend\tlabel\tseconds\na.mp4\t1\t2\tx\t0.2\nA\t4\t4\ty\t0.8\n",
        "start,end,label\n1,1,x\n1,2,x\n2,2,x\n4,4,y\n",
        "a.mp4#1,x\na.mp4#2,x\na.mp4#4,y\n",
        "input,label,confidence\na.mp4#1,x,0.5\na.mp4#2,x,0.5\na.mp4#4,y,0.5\n",
    ],
)
def test_tables_as_people_save_them(text):
    [frames] = read(text)
    assert spelled(frames) == "-xx-y-"


@pytest.mark.parametrize("heading", ["file", "video", "recording"])
def test_a_row_labels_only_its_own_video(heading):
    notes = []
    text = f"{heading},start,end,label\n1/a.mp4,0,1,x\n2/a.mp4,1,2,y\nc.mp4,0,5,z\n"
    found = read(text, ["1/a.mp4", "2/a.mp4", "b.mp4"], notes.append)
    assert list(map(spelled, found)) == ["xx----", "-yy---", "------"]
    assert notes == ["l.csv: 1 of 3 rows name none of the videos, such as 'c.mp4' on line 4"]


def test_a_name_alone_labels_the_whole_video():
    [frames] = read("file,label\na.mp4,x\n")
    assert spelled(frames) == "xxxxxx"
    assert frames.coverage(6) == "labels for 6 of 6 frames of a.mp4 from l.csv"


def test_overlaps_are_counted_once_and_long_ranges_cost_nothing():
    [frames] = read("start,end,label\n2,7,x\n4,999999999999,X\n5,6,x\n")
    assert "4 of 6 frames of a.mp4 from l.csv, and for 999999999994 past" in frames.coverage(6)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("start,end,label\n0,9,x\n1,2,x\n5,6,y\n", "lines 2 and 4: frame 5 .* 'x' and 'y'; keep"),
        ("start,end,label\n0,3,x\n2,9,x\n5,6,y\n", "lines 3 and 4: frame 5"),
        ("start,end,label\n0,5,x\n5,9,y\n", "frame 5 .*`end` is included"),
        ("frame,label\n3,x\n3,y\n", "frame 3 .*; keep"),
        ("a.mp4,x\na.mp4#3,y\n", "frame 3"),
        ("start,end,label\n5,4,x\n", "line 2: the range 5 to 4 is reversed"),
        ("start,end,label\n0.0,5.0,x\n", "`start` is '0.0'.*not a time"),
        ("start,end,label\n0,0:05,x\n", "`end` is '0:05'"),
        ("start,end,label\n0,,x\n", "`end` is ''"),
        ("frame,label\n-1,x\n", "`frame` is '-1'"),
        ("0,1\n1,0\n", "which column holds the frames"),
        ("time,label\n0,x\n", "which column holds the frames"),
        ("file,t0,t1,label\na.mp4,0,5,x\n", "whether column 2 holds frames"),
        ("frame,start,end,label\n1,0,5,x\n", "meant by `frame`, `start`, `end`"),
        ("start,label\n0,x\n", "meant by `start`"),
        ("frame,truth,guess\n0,x,y\n", "which column holds the labels"),
        ("left,right,frame,label\na.mp4,b.mp4,0,x\n", "columns 1 and 2"),
        ("file,frame,label\na.mp4#1,2,x\n", "both the name and a column"),
        ("file,frame,label\na.mp4,1,x\n,2,x\n", "line 3: the video's name is blank"),
        ("file,frame,label\nb.mp4,1,x\n", "none of the videos"),
        ('frame,label\n0,"x\n1,y\n', "line 2: a quote"),
        ("frame,label\n", "labels no frames"),
    ],
)
def test_bad_tables_name_the_cause(text, cause):
    with pytest.raises(TipiError, match=cause):
        read(text)


def test_several_videos_need_a_file_column():
    with pytest.raises(TipiError, match="add a `file` column"):
        read("frame,label\n0,x\n", ["a.mp4", "b.mp4"])
