"""An etcd that speaks TLS and asks for a client's certificate, and hosts that have only IPv6."""

from tests.hosts.etcd import Etcd
from tests.hosts.harness import Job
from tests.hosts.network import Network


def conf(**options):
    return "--rdzv-conf=" + ",".join(f"{key}={value}" for key, value in options.items())


def test_a_job_on_ipv6_outlives_its_coordinators_host(calm, tmp_path):
    with (
        Network(ipv6=True) as network,
        Etcd(tmp_path / "etcd", network.switch, tls=True) as etcd,
        Job(
            tmp_path / "job", "train.py", "fsdp", etcd=etcd, flags=[conf(protocol="https", **etcd.files)]
        ) as job,
    ):
        job.allow(0)
        for node in range(4):
            job.start(node, network.machine())
        job.wait_for("spare_host_ready")
        job.run_to(4)
        pid = job.wait_for("coordinator_elected")["pid"]
        next(agent for agent in job.agents if agent.process.pid == pid).kill()
        assert job.finish() == calm("fsdp")
        assert job.wait_for("fault")["cause"] == "host_lost"
