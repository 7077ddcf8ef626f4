import pytest

from tipi.common.errors import TipiError
from tipi.data.images import list_images
from tipi.data.labels import class_indices, labels_for

NAMES = ["tench, Tinca tinca", "Great Dane", "crane", "crane", "dog, tench hound"]
IDS = ["n01", "n02", "n03", "n04", "n05"]


def read(tmp_path, text, names=("images/a, b.jpg", "images/cafe\u0301.PNG")):
    (root := tmp_path / "set").mkdir(exist_ok=True)
    (root / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return labels_for([root / name for name in names], root)


@pytest.mark.parametrize(
    "text",
    [
        'file,label\n"images/a, b.jpg",3\nimages/café.PNG,1\n',
        "\ufeffFile;Label\r\n\r\na, b.jpg;3,0\r\n;\r\ncafé.PNG;1,0\r\n",
        "images\\a, b.jpg\t3.0\t\n café.png \t 1 \t\n",
        "3;./a, b.jpg\n1;./café.PNG\n1.0;café.PNG\n",
        "Survey;;;\n;label;note;path\n0;3;x;a, b.jpg\n1;1;;café.PNG\n2;4;;other.jpg\n",
        "C:\\set\\images\\a, b.jpg;3.000000e+00\nC:\\set\\images\\café.PNG;1.000000\n",
        "id;class\na, b;03\ncafé;1\n",
        "Labels;\nid;class\na, b;03\ncafé;1\n",
        'file;label;note\na, b.jpg;3;"two\nlines; really"\ncafé.PNG;1;5" wide\n',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert class_indices(read(tmp_path, text), NAMES).tolist() == [3, 1]


def test_folders_tell_equal_names_apart(tmp_path):
    text = "train/1.png,0\nval/1.png,1\ntrain/2.png,2\n"
    assert read(tmp_path, text, ["val/1.png", "val/2.png"]) == ["1", None]
    assert read(tmp_path, "1.png,0\nval/1.png,1\n", ["1.png", "val/1.png"]) == ["0", "1"]
    assert read(tmp_path, "/x/set/1.png,0\n/x/set/y/2.png,1\n", ["1.png", "y/2.png"]) == ["0", "1"]
    with pytest.raises(TipiError, match="fits both"):
        read(tmp_path, "1.png,0\n", ["a/1.png", "b/1.png"])


@pytest.mark.parametrize(
    ("row", "image"),
    [
        ("train/1.png", "val/1.png"),
        ("monday/1.png", "other/1.png"),
        ("monday/1.png", "1.png"),
        ("/data/monday/camera/1.png", "camera/1.png"),
        ("1.jpg", "1.png"),
    ],
)
def test_no_label_is_guessed_across_folders_or_extensions(tmp_path, row, image):
    with pytest.raises(TipiError, match="none of the images"):
        read(tmp_path, f"{row},0\n", [image])
    assert read(tmp_path, f"{row},0\nb.png,1\n", [image, "b.png"]) == [None, "1"]


@pytest.mark.parametrize("heading", [",id,label", '"","id","label"', "Unnamed: 0,id,y_true,label"])
def test_row_numbers_are_not_file_names(tmp_path, heading):
    guess = "0," * ("y_true" in heading)
    rows = [f"{row},{name},{guess}{name % 3}" for row, name in enumerate([4, 2, 0, 5, 1, 3])]
    names = [f"{name}.png" for name in range(6)]
    assert read(tmp_path, "\n".join([heading, *rows]), names) == list("012012")


def test_two_columns_that_could_be_the_names_need_a_heading(tmp_path):
    rows, names = "0,1,cat\n1,0,dog\n", ["0.png", "1.png"]
    with pytest.raises(TipiError, match=r"columns 1 and 2.*head it `file`"):
        read(tmp_path, f"row,id,label\n{rows}", names)
    assert read(tmp_path, f"row,file,label\n{rows}", names) == ["dog", "cat"]


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize("later", ["", '"open too', '5"', "x" * 200_000], ids=len)
def test_an_unclosed_quote_is_named_by_its_line(tmp_path, suffix, later):
    text = f'file,label,note\na{suffix},0,\nb{suffix},1,"open\nc{suffix},2,{later}\n'
    with pytest.raises(TipiError, match=r"line 3: a quote"):
        read(tmp_path, text, ["a.png", "b.png", "c.png"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "label"), [("café", "1"), ("ø", "rosé"), ("ÀÉ°±²", "Größe"), ("a", "€5"), ("a", "1")]
)
def test_short_tables_in_each_encoding(tmp_path, encoding, name, label):
    for heading in ("", "file,label\r\n"):
        text = f"{heading}{name}.png,{label}\r\n".encode(encoding)
        assert read(tmp_path, text, [f"{name}.png"]) == [label]


@pytest.mark.parametrize("encoding", ["cp1251", "cp866", "gb18030"])
def test_names_in_another_encoding_label_nothing(tmp_path, encoding):
    text = "a.png,0\nкот.png,1\nдом.png,2\n".encode(encoding)
    assert read(tmp_path, text, ["a.png", "дом.png", "кот.png"]) == ["0", None, None]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("café.PNG,1\nimages/café.PNG,2\n", "line 2.*both"),
        ("café.PNG,1,2\n", "which column"),
        (",id\n0,café\n", "which column holds the labels"),
        ("other.png,1\n", "none of the images"),
        (b"\x81.png,1\n", "UTF-8"),
        ("id,label\n1,café,3\n", "line 2: more cells"),
        ("", "two columns"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, text, cause):
    with pytest.raises(TipiError, match=cause):
        read(tmp_path, text)


def test_class_folders(tmp_path):
    files = [tmp_path / name for name in ("a.png", "cat/x/a.png")]
    assert labels_for(files, tmp_path) == [None, "cat"]
    assert labels_for(files[:1], tmp_path) is None


def test_names_synonyms_ids_and_indices():
    raw = ["tench, Tinca tinca", "tinca_tinca", "GREAT_DANE", "n04", "2"]
    assert class_indices(raw, NAMES, IDS).tolist() == [0, 0, 1, 3, 2]
    assert class_indices(["1", "3"], ["1", "2", "3"]).tolist() == [0, 2]
    assert class_indices(["0", "1"], ["1", "2", "3"]).tolist() == [0, 1]


@pytest.mark.parametrize("label", ["crane", "5", "-1", "1.5", "1,000", "day1"])
def test_a_label_that_is_not_one_class_is_refused(label):
    with pytest.raises(TipiError, match=label):
        class_indices([label], NAMES, IDS)


def test_the_imagenet_sample(shared):
    root = shared / "data" / "imagenet_val_1300"
    files = list_images(root)
    labels = labels_for(files, root)
    assert labels[:2] == ["472", "260"]
    assert all(labels)
    assert labels_for(files, root / "images", root / "labels.csv") == labels


def test_numbers_are_never_part_names_and_part_indices():
    with pytest.raises(TipiError, match="'3' is not a class"):
        class_indices(["2", "3"], ["0", "1", "3"])
    with pytest.raises(TipiError, match="'1' is the name of a class, and '3' is not"):
        class_indices(["1", "2", "3"], ["1", "2", "5", "10"])


@pytest.mark.parametrize("folders", [["0", "1"], ["1", "3"], ["2", "3"]])
def test_numbered_folders_are_indices_unless_they_count_from_1(folders):
    assert class_indices(folders, NAMES, folders=True).tolist() == list(map(int, folders))
    with pytest.raises(TipiError, match="numbered from 1"):
        class_indices(["02", "01"], NAMES, folders=True)
