"""An orchestrator with a policy of its own: it evicts a straggler as soon as that has cost some seconds.

closeranks run --nproc-per-node 4 --run-dir runs/a train.py &
python examples/orchestrator.py runs/a 30
"""

import json
import sys
import time
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

run_dir, tolerated_seconds = Path(sys.argv[1]), float(sys.argv[2])
url = json.loads((run_dir / "http.json").read_text())["url"]
headers = {"Authorization": f"Bearer {(run_dir / 'token').read_text()}", "Content-Type": "application/json"}
direct = build_opener(ProxyHandler({}))


def call(method, path, body=None):
    data = None if body is None else json.dumps(body).encode()
    try:
        with direct.open(Request(f"{url}/v1/{path}", data, headers, method=method), timeout=30) as response:
            return json.load(response)
    except HTTPError as error:
        if error.code != 409:
            raise
        print("not now:", json.load(error)["message"])
        return {"state": "refused"}


evicted = set()
try:
    while True:
        status = call("GET", "status")
        for straggler in status["stragglers"]:
            rank = straggler["rank"]
            if straggler["lost_seconds"] < tolerated_seconds or rank in evicted:
                continue
            # Every request is safe to repeat, so this loop keeps no account of what it has asked.
            if call("PUT", "spares", {"count": 1})["state"] == "done":
                eviction = {"rank": rank, "pid": status["ranks"][rank]["pid"], "reason": "it is slow"}
                if call("POST", "evictions", eviction)["state"] != "refused":
                    print(f"evicting rank {rank}, {straggler['factor']:.1f} times as slow", flush=True)
                    evicted.add(rank)
        time.sleep(0.5)
except OSError as error:
    print("the job is over:", error)
