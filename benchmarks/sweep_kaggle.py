"""Time `submit` and `sync` as whole processes against a pandas script, and against Kaggle's SDK calls alone.

    python benchmarks/sweep_kaggle.py [--rows 5000000] [--submissions 500] [--repeats 3]

All of them use the tests' fake server on loopback, so the times exclude the network and the benefit of compression.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import polars as pl
import pytest
from harness import (
    KENSEMBLE,
    create_parser,
    create_python_command,
    measure_interleaved,
    measure_process,
    print_comparison,
)

sys.path.append(str(Path(__file__).parents[1] / "tests/kaggle"))
from fake_kaggle import serve_fake_kaggle

# Runs first in every process: points the SDK at the fake server and blocks every other address.
PREAMBLE_TEMPLATE = """
import sys
from kagglesdk import kaggle_env
kaggle_env._env_to_endpoint[kaggle_env.KaggleEnv.TEST] = "http://127.0.0.1:{port}"
def block_other_addresses(event, arguments):
    if event == "socket.getaddrinfo" and arguments[:2] != ("127.0.0.1", {port}):
        raise OSError("not the fake Kaggle server")
sys.addaudithook(block_other_addresses)
"""
KENSEMBLE_SCRIPT = "import runpy; runpy.run_module('kensemble', run_name='__main__')"
SDK_HELPERS = """
import os, requests
from kagglesdk import KaggleClient
from kagglesdk.competitions.types import competition_api_service as types

api = KaggleClient().competitions.competition_api_client

def create_request(request_type, **fields):
    request = request_type()
    for name, value in dict(fields, competition_name="cats").items():
        setattr(request, name, value)
    return request

def submit_file(name):
    fields = {"file_name": name, "content_length": os.path.getsize(name)}
    upload = api.start_submission_upload(create_request(types.ApiStartSubmissionUploadRequest, **fields))
    with open(name, "rb") as file:
        requests.put(upload.create_url, file).raise_for_status()
    fields = {"blob_file_tokens": upload.token, "submission_description": "manual"}
    api.create_submission(create_request(types.ApiCreateSubmissionRequest, **fields))

def list_submissions():
    submissions = []
    token = ""
    while True:
        page = api.list_submissions(create_request(types.ApiListSubmissionsRequest, page_size=50, page_token=token))
        submissions += page.submissions
        token = page.next_page_token
        if not token:
            return submissions
"""
PANDAS_SUBMIT_SCRIPT = """
import zipfile, numpy as np, pandas as pd
frame = pd.read_csv("submission.csv")
assert frame["id"].is_unique and np.isfinite(frame["t"]).all()
with zipfile.ZipFile("submission.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
    archive.write("submission.csv")
submit_file("submission.zip")
"""
PANDAS_SYNC_SCRIPT = """
import pandas as pd
frame = pd.DataFrame([submission.to_dict() for submission in list_submissions()])
frame.to_csv("submissions.csv")
print(frame.head(20))
"""
CASES = {  # command -> its flags, the pandas script, the SDK-only script
    "sync": ([], PANDAS_SYNC_SCRIPT, "list_submissions()"),
    "submit": (["--yes", "--again", "--wait", "0"], PANDAS_SUBMIT_SCRIPT, "submit_file('submission.csv')"),
}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--submissions", type=int, default=500)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name, pytest.MonkeyPatch.context() as monkeypatch:
        directory = Path(directory_name)
        values = np.random.default_rng(0).random(arguments.rows)
        pl.DataFrame({"id": np.arange(arguments.rows), "t": values}).write_csv(directory / "a.csv")
        (directory / "registry.yaml").write_text("competition: cats\nsources: [a.csv]")
        measure_process([*KENSEMBLE, "build", "registry.yaml"], directory)
        with serve_fake_kaggle(monkeypatch, directory / "user") as kaggle:
            for index in range(arguments.submissions):
                kaggle.add_submission(fileName=f"{index}.csv", description="manual")
            preamble = PREAMBLE_TEMPLATE.format(port=urlsplit(kaggle.url).port)
            for name, (flags, pandas_script, sdk_script) in CASES.items():
                commands = {
                    "kensemble": [*create_python_command(preamble + KENSEMBLE_SCRIPT), name, "registry.yaml", *flags],
                    "pandas": create_python_command(preamble + SDK_HELPERS + pandas_script),
                    "SDK only": create_python_command(preamble + SDK_HELPERS + sdk_script),
                }
                cases = {key: partial(measure_process, command, directory) for key, command in commands.items()}
                print_comparison(name, measure_interleaved(cases, arguments.repeats))


if __name__ == "__main__":
    main()
