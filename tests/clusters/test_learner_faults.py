"""A short drill of `torchbeast launch`, with each kind of fault. scripts/drill has the long one."""

from drill.learners import Job


def test_hosts_with_a_disk_each_come_and_go(network):
    job = Job(network, count=2, peer_timeout=8)
    job.strike("join", 0)
    job.strike("join", 1)
    job.strike("partition", job.first_host())
    job.strike("kill", job.first_host())
    job.finish()
