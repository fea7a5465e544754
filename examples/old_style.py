"""A trainer in the 2019 style: a Server, two queues, an ActorPool, and two threads."""

import concurrent.futures
import tempfile
import time
from pathlib import Path

import libtorchbeast
import numpy as np
import torch

from torchbeast import polybeast_learner
from torchbeast.core.file_writer import FileWriter


class Cue:
    """Shows one of three lights, and pays 1 for its button. Episodes last ten steps."""

    def reset(self):
        self.steps = 0
        return self.show()

    def step(self, action):
        self.steps += 1
        reward = float(action == self.light)
        return self.show(), reward, self.steps == 10, {}

    def show(self):
        self.light = np.random.randint(3)
        return np.eye(3, dtype=np.float32)[self.light]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.baseline = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)

    def forward(self, inputs, core_state):
        logits = self.policy(inputs["frame"])
        action = torch.distributions.Categorical(logits=logits).sample()
        return (action, logits, self.baseline(inputs["frame"]).squeeze(-1)), core_state


def train(address):
    flags = polybeast_learner.parser.parse_args(["--unroll_length", "10", "--discounting", "0.5"])
    flags.learner_device = flags.actor_device = torch.device("cpu")
    size = flags.batch_size
    queue = libtorchbeast.BatchingQueue(1, size, size, maximum_queue_size=size)
    batcher = libtorchbeast.DynamicBatcher()
    actors = libtorchbeast.ActorPool(flags.unroll_length, queue, batcher, [address] * size, ())

    model, actor_model = Net(), Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    stats, writer = {}, FileWriter(rootdir="~/logs/torchbeast")
    learning = flags, queue, model, actor_model, optimizer, scheduler, stats, writer
    with concurrent.futures.ThreadPoolExecutor() as threads:
        jobs = [
            threads.submit(actors.run),
            threads.submit(polybeast_learner.inference, flags, batcher, actor_model),
            threads.submit(polybeast_learner.learn, *learning),
        ]
        try:
            while stats.get("step", 0) < 5000 and not any(job.done() for job in jobs):
                time.sleep(0.1)
        finally:
            batcher.close()
            queue.close()
    writer.close()
    for job in jobs:
        job.result()
    print(f"Mean return: {stats['mean_episode_return']}")  # Random play gets 3.3.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor() as thread:
        server = libtorchbeast.Server(Cue, address := f"unix:{Path(folder, 'cue')}")
        thread.submit(server.run)
        try:
            train(address)
        finally:
            server.stop()
