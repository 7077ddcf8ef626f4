import pytest

from tipi.common.errors import TipiError
from tipi.data.images import list_images
from tipi.data.labels import class_indices, labels_for

NAMES = ["tench, Tinca tinca", "Great Dane", "crane", "crane", "dog, tench hound"]
IDS = ["n01", "n02", "n03", "n04", "n05"]


def read(tmp_path, text, names=("images/a, b.jpg", "images/cafe\u0301.PNG")):
    (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return labels_for([tmp_path / name for name in names], tmp_path)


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
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert class_indices(read(tmp_path, text), NAMES).tolist() == [3, 1]


def test_folders_tell_equal_names_apart(tmp_path):
    text = "train/1.png,0\nval/1.png,1\ntrain/2.png,2\n"
    assert read(tmp_path, text, ["val/1.png", "val/2.png"]) == ["1", None]
    assert read(tmp_path, "1.png,0\nval/1.png,1\n", ["1.png", "val/1.png"]) == ["0", "1"]
    assert read(tmp_path, "/x/1.png,0\n/x/y/2.png,1\n", ["1.png", "y/2.png"]) == ["0", "1"]
    with pytest.raises(TipiError, match="fits both"):
        read(tmp_path, "1.png,0\n", ["a/1.png", "b/1.png"])


def test_a_table_for_another_split_labels_nothing(tmp_path):
    with pytest.raises(TipiError, match="none of the images"):
        read(tmp_path, "train/1.png,0\n", ["val/1.png"])
    assert read(tmp_path, "validation/1.png,0\n", ["val/1.png"]) == ["0"]
    assert read(tmp_path, "val/1.png,0\n", ["noisy/1.png"]) == ["0"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("café.PNG,1\nimages/café.PNG,2\n", "line 2.*both"),
        ("café.PNG,1,2\n", "which column"),
        ("other.png,1\n", "none of the images"),
        ("café.PNG,1\n".encode("cp1252"), "UTF-8"),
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


def test_a_row_falls_back_to_its_stem(tmp_path):
    text = "a.jpg,0\nb.jpg,1\nb.png,2\nc.1,3\n"
    assert read(tmp_path, text, ["a.png", "b.png", "c.png"]) == ["0", "2", None]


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
