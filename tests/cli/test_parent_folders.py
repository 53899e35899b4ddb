import pytest

from jaxdata.cli import main


@pytest.mark.parametrize(
    ("other", "message"),
    [("b/config/1.0.0/dataset_info.json", "several datasets"), ("b/x.tar", "and other things")],
)
def test_one_dataset_does_not_stand_for_a_folder_of_several(tmp_path, capsys, other, message):
    for name in ("a/1.0.0/dataset_info.json", other):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text('{"name": "a", "splits": []}')
    assert main(["verify", str(tmp_path)]) == 2
    assert message in capsys.readouterr().err
