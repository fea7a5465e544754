"""Population-based training with Ray Tune. It needs `pip install "ray[tune]"`.

At intervals the worst trials take over the weights of the best, and go on with changed settings.
`python population.py [TRIALS [STEPS]]` uses the cluster of RAY_ADDRESS, or starts one on this host.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

import torchbeast

TRIALS = int(sys.argv[1]) if sys.argv[1:] else 4
STEPS = int(sys.argv[2]) if sys.argv[2:] else 200_000
ROUNDS = 5


def trial(settings):
    with tempfile.TemporaryDirectory() as savedir:
        # Tune starts a trial again to give it another's checkpoint. A run resumes from that.
        if checkpoint := tune.get_checkpoint():
            checkpoint.to_directory(Path(savedir, "run"))
        config = torchbeast.Config(
            savedir=savedir, xpid="run", total_steps=STEPS, num_servers=0, torch_threads=1
        )
        with torchbeast.Learner("CartPole-v1", config=config) as learner:
            learner.set(**settings)
            reported = learner.step * ROUNDS // STEPS
            for rollout in learner.rollouts():
                learner.update(rollout)
                if reported < (reported := learner.step * ROUNDS // STEPS):
                    report(learner, reported)


def report(learner, number):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(learner.save(), folder)
        score = {"round": number, "mean_return": learner.metrics["mean_return_100"]}
        tune.report(score, checkpoint=tune.Checkpoint.from_directory(folder))


if __name__ == "__main__":
    rates = [1e-6, 3e-3, 1e-4, 1e-3]
    scheduler = PopulationBasedTraining(
        time_attr="round",
        perturbation_interval=1,
        hyperparam_mutations={"learning_rate": tune.loguniform(1e-4, 1e-2)},
        synch=True,
    )
    results = tune.Tuner(
        trial,
        param_space={"learning_rate": tune.grid_search((rates * TRIALS)[:TRIALS])},
        tune_config=tune.TuneConfig(metric="mean_return", mode="max", scheduler=scheduler),
        run_config=tune.RunConfig(stop={"round": ROUNDS}),
    ).fit()
    best = results.get_best_result()
    print(f"The best return is {best.metrics['mean_return']:.1f}, with {best.config}.")
