"""Test `submit`, `sync` and remote sources with the real Kaggle clients against a fake server."""

import base64
import io
import json
import time
import zipfile
from email.utils import formatdate
from importlib import metadata

import pytest
from fake_kaggle import DROP_REQUEST, DROP_RESPONSE, REFRESHED_TOKEN, TOKEN, serve_fake_kaggle

import kensemble

REGISTRY = {"competition": "cats", "sample": "sample.csv", "sources": ["a.csv", "b.csv"]}
PINNED_REGISTRY = {"sources": {"remote": {"dataset": "me/data/versions/2", "test": "p.csv"}}}
BASIC_AUTHORIZATION = "Basic " + base64.b64encode(b"me:dummy-key").decode()
SUBMIT = ("submit", "registry.yaml", "--yes")


@pytest.fixture
def run_id(workspace):
    workspace.write_source("a.csv", [0.25, 0.5, 1.0])
    workspace.write_source("b.csv", [0.75, 0.25, 0.5])
    workspace.write_source("sample.csv", [0.5, 0.5, 0.5])
    return workspace.build(REGISTRY)["id"]


@pytest.fixture
def kaggle(workspace, run_id, monkeypatch, tmp_path):
    with serve_fake_kaggle(monkeypatch, tmp_path / "user") as server:
        yield server
    assert TOKEN.encode() not in (tmp_path / "home/ledger.sqlite").read_bytes()


def get_public_scores(workspace):
    return {row["id"]: row["public"] for row in workspace.run_json("runs", "registry.yaml")}


def test_submit_waits_and_records_score(workspace, kaggle, run_id):
    report = workspace.run_successfully(*SUBMIT, "-m", "first [try]")
    assert "Public score 0.875" in report
    assert kaggle.sleep_seconds
    assert kaggle.blobs["1000"] == (workspace.path / "submission.csv").read_bytes()
    assert kaggle.submissions[0]["description"].startswith(f"first [try] [kensemble {run_id}")
    for request in kaggle.requests:
        assert request.authorization == (None if request.method == "PUT" else f"Bearer {TOKEN}")
    assert get_public_scores(workspace) == {run_id: 0.875}
    assert "first [try]" in workspace.run_successfully("runs", "show", "registry.yaml")


def test_submit_requires_confirmation_and_dry_run_sends_nothing(workspace, kaggle):
    assert "would submit" in workspace.run_successfully("submit", "registry.yaml", "--dry-run", "--yes")
    for answer in ("n\n", ""):
        result = workspace.run("submit", "registry.yaml", input=answer)
        assert result.exit_code == 2 and "1 of the 4 left" in result.stderr
    assert not kaggle.count_requests("StartSubmissionUpload")
    workspace.run_successfully("submit", "registry.yaml", input="y\n")
    assert len(kaggle.submissions) == 1


def test_python_api_submits_once_and_syncs(workspace, kaggle, run_id):
    assert kensemble.submit("registry.yaml", dry_run=True).status == "not sent"
    assert not kaggle.count_requests("StartSubmissionUpload")

    result = kensemble.submit("registry.yaml", message="from a notebook")
    assert "Public score 0.875" in repr(result)
    assert kaggle.submissions[0]["description"].startswith("from a notebook")
    assert kaggle.blobs["1000"] == (workspace.path / "submission.csv").read_bytes()
    assert get_public_scores(workspace) == {run_id: 0.875}
    with pytest.raises(kensemble.KensembleError, match="already submitted"):
        kensemble.submit("registry.yaml")

    synced = kensemble.sync("registry.yaml")
    assert synced.to_dict() == workspace.run_json("sync", "registry.yaml")
    assert synced.to_pandas()["run"].tolist() == [run_id]
    assert "0.875" in synced._repr_html_()


def test_submit_rejects_duplicate_with_new_ledger(workspace, kaggle, monkeypatch, tmp_path):
    workspace.run_successfully(*SUBMIT)
    monkeypatch.setenv("KENSEMBLE_HOME", str(tmp_path / "elsewhere"))
    workspace.build(REGISTRY)
    assert "already submitted" in workspace.run_expecting_error(*SUBMIT)
    workspace.run_successfully(*SUBMIT, "--again")
    assert len(kaggle.submissions) == 2


def test_submit_sends_once_when_response_is_lost(workspace, kaggle, run_id):
    kaggle.faults["CreateSubmission"] = [DROP_RESPONSE]
    assert "response was lost" in workspace.run_successfully(*SUBMIT)
    assert kaggle.count_requests("CreateSubmission") == 1
    assert get_public_scores(workspace) == {run_id: 0.875}


@pytest.mark.parametrize("fault", [DROP_REQUEST, 500, (200, {"ref": 0, "message": "Could not"}, {})])
def test_submit_does_not_resend_unlisted_submission(workspace, kaggle, run_id, fault):
    kaggle.faults["CreateSubmission"] = [fault]
    assert "has not appeared" in workspace.run_expecting_error(*SUBMIT)
    assert "may already have been submitted" in workspace.run_expecting_error(*SUBMIT)
    assert kaggle.count_requests("CreateSubmission") == 1
    assert get_public_scores(workspace) == {run_id: None}
    [body] = kaggle.get_request_bodies("CreateSubmission")
    kaggle.handle_request("CreateSubmission", body)
    kaggle.pending_poll_count = 0
    assert [row["status"] for row in workspace.run_json("sync", "registry.yaml")["submissions"]] == ["complete"]


def test_submit_retries_upload_and_stops_if_it_fails(workspace, kaggle):
    kaggle.faults["PUT"] = [503] * 5
    assert "503" in workspace.run_expecting_error(*SUBMIT)
    assert not kaggle.count_requests("CreateSubmission")
    workspace.run_successfully(*SUBMIT)
    assert kaggle.blobs["1000"] == (workspace.path / "submission.csv").read_bytes()


@pytest.mark.parametrize(("status", "hint"), [(400, "rejected for"), (401, "token"), (403, "rules"), (429, "later")])
def test_submit_rejection_is_redacted_and_allows_resubmission(workspace, kaggle, status, hint):
    kaggle.faults["CreateSubmission"] = [status]
    message = workspace.run_expecting_error(*SUBMIT)
    assert str(status) in message
    assert hint in message
    assert "Bearer ***" in message
    assert TOKEN not in message
    assert kaggle.count_requests("CreateSubmission") == 1
    workspace.run_successfully(*SUBMIT)


def test_sync_honours_retry_after_seconds(workspace, kaggle):
    kaggle.faults["ListSubmissions"] = [(429, {}, {"Retry-After": "7"})]
    workspace.run_successfully("sync", "registry.yaml")
    assert kaggle.sleep_seconds == [7]


def test_submit_reports_scoring_error(workspace, kaggle):
    kaggle.outcome = {"status": "ERROR", "errorDescription": "Evaluation Exception: 3 rows"}
    assert "Evaluation Exception: 3 rows" in workspace.run_expecting_error(*SUBMIT)


def test_sync_records_score_of_pending_submission(workspace, kaggle, run_id):
    assert workspace.run_json(*SUBMIT, "--wait", 0)["status"] == "pending"
    workspace.run_successfully("sync", "registry.yaml")
    assert get_public_scores(workspace) == {run_id: 0.875}


def test_submit_stops_on_exhausted_quota_but_not_unknown_quota(workspace, kaggle):
    kaggle.limits = {"numToday": 5, "numTotal": 20}
    assert "quota" in workspace.run_expecting_error(*SUBMIT)
    assert not kaggle.count_requests("PUT")
    kaggle.limits = {}
    workspace.run_successfully(*SUBMIT)


def test_submit_validates_against_sample_before_any_request(workspace, kaggle):
    workspace.write_source("short.csv", [0.5, 0.5])
    assert "short.csv" in workspace.run_expecting_error(*SUBMIT, "--file", "short.csv")
    assert not kaggle.requests


def test_submit_restores_overwritten_run_and_zips_large_file(workspace, kaggle, run_id, monkeypatch):
    expected = (workspace.path / "submission.csv").read_bytes()
    workspace.build(REGISTRY | {"combine": "max"})
    monkeypatch.setattr("kensemble.commands.submit.ZIP_THRESHOLD_BYTES", 10)
    workspace.run_successfully(*SUBMIT, run_id)
    with zipfile.ZipFile(io.BytesIO(kaggle.blobs["1000"])) as archive:
        assert [archive.read(name) for name in archive.namelist()] == [expected]


def test_submit_to_notebook_only_competition(workspace, kaggle, run_id):
    kaggle.competition = {"isKernelsSubmissionsOnly": True}
    assert "freeze" in workspace.run_expecting_error(*SUBMIT)
    assert not kaggle.count_requests("PUT")
    workspace.run_successfully(*SUBMIT, run_id, "--notebook", "me/blend")
    [body] = kaggle.get_request_bodies("CreateCodeSubmission")
    assert (body["kernelSlug"], body["kernelVersion"], body["fileName"]) == ("blend", 3, "submission.csv")
    assert get_public_scores(workspace) == {run_id: 0.875}


def test_sync_reads_all_pages_and_matches_by_digest(workspace, kaggle, run_id):
    content = (workspace.path / "submission.csv").read_bytes()
    kaggle.add_submission(content, description="manual", publicScore="0.5", privateScore="0.25")
    kaggle.add_submission(content.replace(b"0.5", b"0.6"), description="the same size")
    for _ in range(49):
        kaggle.add_submission(b"other", publicScore="")
    for _ in range(2):
        record = workspace.run_json("sync", "registry.yaml")
        assert (len(record["submissions"]), record["matched"]) == (51, 1)
    [row] = workspace.run_json("runs", "registry.yaml")
    assert (row["public"], row["private"], kaggle.count_requests("DownloadSubmission")) == (0.5, 0.25, 2)
    assert "51 submissions" in workspace.run_successfully("sync", "registry.yaml")


def test_credentials_missing_or_given_as_username_and_key(workspace, kaggle, monkeypatch):
    monkeypatch.delenv("KAGGLE_API_TOKEN")
    assert "no Kaggle credentials" in workspace.run_expecting_error("sync", "registry.yaml")
    assert not kaggle.requests
    monkeypatch.setenv("KAGGLE_USERNAME", "me")
    monkeypatch.setenv("KAGGLE_KEY", TOKEN)
    kaggle.faults["ListSubmissions"] = [401]
    assert "Basic ***" in workspace.run_expecting_error("sync", "registry.yaml")
    assert kaggle.requests[0].authorization == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()


def test_outdated_sdk_is_rejected(workspace, kaggle, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "0.1.19")
    assert "upgrade" in workspace.run_expecting_error("sync", "registry.yaml")


def test_remote_sources_are_pinned_cached_and_restored(workspace, kaggle):
    kaggle.files["nb", 3, "submission.csv"] = b"id,t\n0,3\n1,6\n2,9\n"
    kaggle.files["nb", 4, "submission.csv"] = b"id,t\n0,0\n1,0\n2,0\n"
    kaggle.files["data", 2, "x/p.csv"] = b"id,t\n2,0\n1,3\n0,6\n"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("old.csv", "id,t\n0,0\n1,3\n2,6\n")
    kaggle.add_submission(buffer.getvalue())
    sources = {"n": {"notebook": "me/nb"}, "d": {"dataset": "me/data/versions/2", "test": "x/p.csv"}}
    result = workspace.run(
        "build", workspace.write_file("r.yaml", {"sources": sources | {"s": {"submission": 1000}}}), "--json"
    )
    assert result.stdout.startswith("{")
    assert TOKEN not in result.output
    assert workspace.read_values() == [3, 4, 5]
    recipe = workspace.run_json("runs", "show", "r.yaml")["snapshot"]["recipe"]
    assert recipe["sources"]["n"]["notebook"] == "me/nb/versions/3"
    kaggle.latest_version = 4
    kaggle.requests.clear()
    workspace.run_successfully("runs", "restore", "r.yaml", "-o", "again.csv")
    assert workspace.read_values(name="again.csv") == [3, 4, 5]
    assert not kaggle.requests


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"notebook": "me/absent"}, "404"),
        ({"notebook": "absent"}, "owner/name"),
        ({"dataset": "me/data"}, "name its file"),
        ({"dataset": "me/data", "test": "../x.csv"}, "within the dataset"),
        ({"dataset": "me/data", "notebook": "me/nb"}, "only one of"),
    ],
)
def test_invalid_remote_source_is_rejected(workspace, kaggle, keys, message):
    assert message in workspace.build_expecting_error({"sources": {"x": keys}})


def test_submit_validates_file_without_registry(workspace, kaggle, run_id):
    arguments = ("submit", ".", "--yes", "-c", "https://www.kaggle.com/competitions/cats", "--file")
    assert "blank.csv" in workspace.run_expecting_error(*arguments, workspace.write_source("blank.csv", [1, "", 3]))
    record = workspace.run_json(*arguments, "submission.csv")
    assert (record["run"], record["competition"]) == (run_id, "cats")
    assert "no sample" in record["notes"][0]


def test_submit_rejects_invalid_large_file(workspace, kaggle, run_id, monkeypatch):
    monkeypatch.setattr("kensemble.commands.submit.ZIP_THRESHOLD_BYTES", 10)
    lines = (workspace.path / "submission.csv").read_text().splitlines()
    workspace.write_file("duplicate.csv", "\n".join([*lines, lines[-1], ""]))
    assert "duplicate id" in workspace.run_expecting_error(*SUBMIT, "--file", "duplicate.csv")
    assert not kaggle.count_requests("PUT")


@pytest.fixture
def pinned_dataset(kaggle):
    kaggle.files["data", 2, "p.csv"] = b"id,t\n0,1\n1,2\n2,3\n"


def write_api_key(directory):
    directory.mkdir(parents=True)
    (directory / "kaggle.json").write_text(json.dumps({"username": "me", "key": "dummy-key"}))


def write_oauth_login(monkeypatch, tmp_path, expiry_year):
    monkeypatch.delenv("KAGGLE_API_TOKEN")
    login = {
        "refresh_token": "dummy-refresh",
        "access_token": "dummy-saved",
        "access_token_expiration": f"{expiry_year}-01-01T00:00:00+00:00",
    }
    (tmp_path / "user/.kaggle").mkdir(parents=True)
    (tmp_path / "user/.kaggle/credentials.json").write_text(json.dumps(login))


def test_api_key_is_read_from_xdg_config_home(workspace, kaggle, monkeypatch, tmp_path):
    monkeypatch.delenv("KAGGLE_API_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    write_api_key(tmp_path / "xdg/kaggle")
    workspace.run_successfully("sync", "registry.yaml")
    assert [request.authorization for request in kaggle.requests] == [BASIC_AUTHORIZATION]


def test_rejected_token_falls_back_to_api_key(workspace, kaggle, pinned_dataset, tmp_path):
    write_api_key(tmp_path / "user/.kaggle")
    kaggle.rejected_tokens.add(TOKEN)
    workspace.run_successfully(*SUBMIT)
    assert kaggle.count_requests("CreateSubmission") == 1
    assert kaggle.requests[-1].authorization == BASIC_AUTHORIZATION
    workspace.build(PINNED_REGISTRY)
    assert workspace.read_values() == [1, 2, 3]
    assert kaggle.requests[-1][::2] == ("DownloadDataset", BASIC_AUTHORIZATION)


@pytest.mark.parametrize(("expiry_year", "status"), [(2000, 401), (2000, 403), (2999, 401)])
def test_oauth_login_is_refreshed_when_rejected(workspace, kaggle, monkeypatch, tmp_path, expiry_year, status):
    write_oauth_login(monkeypatch, tmp_path, expiry_year)
    kaggle.faults["ListSubmissions"] = [status]
    workspace.run_successfully("sync", "registry.yaml")
    headers = [request.authorization for request in kaggle.requests]
    assert headers == ["Bearer dummy-saved", None, f"Bearer {REFRESHED_TOKEN}"]


def test_oauth_login_is_refreshed_only_once(workspace, kaggle, monkeypatch, tmp_path):
    write_oauth_login(monkeypatch, tmp_path, expiry_year=2000)
    kaggle.rejected_tokens = {"dummy-saved", REFRESHED_TOKEN}
    message = workspace.run_expecting_error("sync", "registry.yaml")
    assert "401" in message
    assert "dummy" not in message
    assert kaggle.count_requests("GenerateAccessToken") == 1


def test_cached_source_needs_no_request_with_expired_login(workspace, kaggle, pinned_dataset, monkeypatch, tmp_path):
    workspace.build(PINNED_REGISTRY)
    write_oauth_login(monkeypatch, tmp_path, expiry_year=2000)
    kaggle.requests.clear()
    workspace.build(PINNED_REGISTRY)
    assert workspace.read_values() == [1, 2, 3]
    assert not kaggle.requests


def test_build_uses_and_preserves_kagglehub_login(workspace, kaggle, pinned_dataset, monkeypatch):
    from kagglehub import config

    monkeypatch.setattr(config, "_kaggle_credentials", None)
    config.set_kaggle_api_token("dummy-login")
    workspace.build(PINNED_REGISTRY)
    assert kaggle.requests[-1].authorization == "Bearer dummy-login"
    assert config.get_kaggle_credentials().api_key == "dummy-login"


def test_attach_failure_in_notebook_is_reported_without_retries(workspace, kaggle, monkeypatch):
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Batch")
    monkeypatch.setenv("KAGGLE_DATA_PROXY_URL", kaggle.url)
    monkeypatch.setenv("KAGGLE_USER_SECRETS_TOKEN", "dummy-jwt")
    monkeypatch.setenv("KAGGLE_DATA_PROXY_TOKEN", "dummy-proxy")
    reason = "New Datasets cannot be attached in non-interactive sessions"
    kaggle.faults["AttachDatasourceUsingJwtRequest"] = [(200, {"wasSuccessful": False, "errors": [reason]})] * 4
    assert reason in " ".join(workspace.build_expecting_error(PINNED_REGISTRY).split())
    assert len(kaggle.requests) == 1


def test_submit_distinguishes_total_limit_from_daily_quota(workspace, kaggle):
    kaggle.limits = {"numTotal": 200, "limitedByTotal": True}
    message = workspace.run_expecting_error(*SUBMIT)
    assert "total limit" in message
    assert "00:00" not in message
    kaggle.limits["numAllowedNow"] = 2
    result = workspace.run_json(*SUBMIT, "--dry-run")
    assert result["left"] == 2
    assert any("total limit" in note for note in result["notes"])


def test_sync_honours_retry_after_date(workspace, kaggle, monkeypatch):
    now = int(time.time())
    monkeypatch.setattr(time, "time", lambda: now)
    kaggle.faults["ListSubmissions"] = [
        (429, {}, {"Retry-After": formatdate(now + 40, usegmt=True)}),
        (503, {}, {"Retry-After": "soon"}),
        (429, {}, {"Retry-After": formatdate(now + 3600, usegmt=True)}),
    ]
    assert "3600" in workspace.run_expecting_error("sync", "registry.yaml")
    assert kaggle.sleep_seconds == [40, 1]
