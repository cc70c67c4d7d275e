"""`--junit`, and the JSON fields that a pipeline keeps."""

from xml.etree import ElementTree

import pytest

import repack
from support.commands import cli, command
from support.containers import flip
from support.gguf_files import write_gguf
from support.requirements import posix_only
from support.tensors import weights

NAMES = ['<a b="c">&amp;]]>', "bell\a\x1b[31m\nline", "not utf-8 \udcff", "é\ufffe"]
SHOWN = ['<a b="c">&amp;]]>', "bell\\x07\\x1b[31m\\nline", "not utf-8 \\udcff", "é\\ufffe"]


@pytest.fixture
def converted(tmp_path):
    return repack.convert(write_gguf(tmp_path / "model.gguf", [weights(name, "f32", [8]) for name in NAMES]))


def verify(path, *flags):
    report = path.with_name("report.xml")
    run = command("verify", path, "--checksums-only", "--junit", report, *flags)
    return run, ElementTree.parse(report).find("testsuite")


def outcomes(suite):
    return {case.get("name"): [child.tag for child in case] for case in suite.iter("testcase")}


def test_each_tensor_is_a_case_and_its_name_stays_text(converted):
    run, suite = verify(converted.output, "--json")
    assert outcomes(suite) == {"model.rpk": []} | {name: ["skipped"] for name in SHOWN}
    assert (suite.get("tests"), suite.get("failures")) == ("5", "0")
    assert suite.find(".//property[@name='id']").get("value") == converted.container.id
    assert (run.json["repack_version"], run.json["target"]) == (repack.__version__, "opencl")
    assert run.json["seconds"] > 0


def test_failures_and_tensors_that_were_left_out_are_told_apart(converted):
    flip(converted.output, converted.container.tensors[1].planes[0].offset)
    run, suite = verify(converted.output, "--tensor", "[bn]*")
    assert run.code == 1 and (suite.get("failures"), suite.get("skipped")) == ("1", "3")
    assert [outcomes(suite)[name] for name in SHOWN] == [["skipped"], ["failure"], ["skipped"], ["skipped"]]
    assert ["left out" in skipped.text for skipped in suite.iter("skipped")] == [False, True, True]


def test_an_error_replaces_an_earlier_success(converted):
    assert verify(converted.output)[0].code == 0
    converted.output.unlink()
    run, suite = verify(converted.output)
    assert run.code == 3 and outcomes(suite) == {"verify": ["error"]}
    assert "cannot be read" in suite.find(".//error").get("message")


@pytest.mark.parametrize(
    "line", ["verify {} --junit {} --quik", "verify {} --junit={} --timeout soon", "verfy {} --junit {}"]
)
def test_a_mistyped_command_replaces_an_earlier_success(line, converted):
    assert verify(converted.output)[0].code == 0
    report = converted.output.with_name("report.xml")
    assert command(*line.format(converted.output, report).split()).code == 2
    assert outcomes(ElementTree.parse(report).find("testsuite")) == {"verify": ["error"]}


@pytest.mark.usefixtures("unsupervised")
def test_only_what_a_device_saw_passes_and_warnings_are_kept(tmp_path):
    blank = weights("blank", "q5_0", [8, 32])
    blank.data[:] = 0
    tensors = [weights("matrix", "q5_0", [64, 96]), blank, weights("norm", "f32", [8])]
    path = repack.convert(write_gguf(tmp_path / "model.gguf", tensors)).output
    run = command("verify", path, "--junit", tmp_path / "report.xml", "--json")
    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert outcomes(suite) == {"model.rpk": [], "matrix": [], "blank": [], "norm": ["skipped"]}
    assert suite.find("system-err").text == run.err.strip() != ""
    assert (suite.findtext("system-out") or "").splitlines() == run.json["caveats"]


def test_no_other_file_is_replaced_and_a_bad_name_is_refused(converted):
    before = converted.output.read_bytes()
    for name in converted.output, converted.output.parent, converted.output.parent / "no" / "folder.xml":
        assert command("verify", converted.output, "--checksums-only", "--junit", name).code == 5
    assert command("verify", "--junit", converted.output, "--quik").code == 2
    assert converted.output.read_bytes() == before


@posix_only
def test_a_pipe_gets_one_document(converted):
    run = cli("verify", converted.output, "--checksums-only", "--junit", "/dev/stderr")
    assert ElementTree.fromstring(run.err).find("testsuite").get("errors") == "0"


def keys_in(report):
    """What GitLab tells a job's cases apart by."""
    return [(case.get("classname"), case.get("name")) for case in ElementTree.parse(report).iter("testcase")]


def test_runs_of_one_job_have_cases_of_their_own(converted, tmp_path, monkeypatch):
    """The same model on two phones of a kind; then in another folder, as the next pipeline has it."""
    keys = {}
    for checkout in "first", "second":
        monkeypatch.setenv("CI_PROJECT_DIR", str(tmp_path / checkout))
        for phone in "left", "right":
            folder = tmp_path / checkout / phone
            folder.mkdir(parents=True)
            monkeypatch.chdir(folder)
            assert command("verify", converted.output, "--checksums-only", "--junit", "verify.xml").code == 0
            keys[checkout, phone] = keys_in("verify.xml")
    assert len({*keys["first", "left"], *keys["first", "right"]}) == 2 * (1 + len(NAMES))
    assert keys["first", "left"] == keys["second", "left"]


def test_two_models_differ_although_their_reports_had_one_name(converted, tmp_path):
    other = tmp_path / "other.rpk"
    other.write_bytes(converted.output.read_bytes())
    classes = [verify(path)[1].findall("testcase")[-1].get("classname") for path in (converted.output, other)]
    assert "model.rpk" in classes[0] and "other.rpk" in classes[1]


def test_errors_of_two_runs_stay_two(tmp_path):
    reports = [tmp_path / "a.xml", tmp_path / "b.xml"]
    for report in reports:
        assert command("verify", tmp_path / "absent.rpk", "--junit", report).code == 3
    assert keys_in(reports[0]) != keys_in(reports[1])
