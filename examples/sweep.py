"""An Optuna sweep in one process. A trial that falls behind is pruned: its `with` block ends."""

import optuna

import torchbeast

STEPS, REPORTS = 100_000, 5


def objective(trial):
    config = torchbeast.Config(
        learning_rate=trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True),
        total_steps=STEPS,
        num_actors=64,  # So few steps need fresher weights than the preset gives.
        eval_interval=STEPS // REPORTS,
        eval_episodes=16,
        disable_checkpoint=True,
    )
    with torchbeast.Learner("CartPole-v1", config=config) as learner:
        reported = 0
        for rollout in learner.rollouts():
            learner.update(rollout)
            row = learner.metrics
            if "eval/mean_return" in row and row["step"] > reported:
                reported = row["step"]
                trial.report(row["eval/mean_return"], reported // config.eval_interval)
                if trial.should_prune():
                    raise optuna.TrialPruned
    return learner.metrics["eval/mean_return"]


def sweep(trials=6, callbacks=()):
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2),
    )
    study.enqueue_trial({"learning_rate": 3e-3})
    study.optimize(objective, n_trials=trials, callbacks=callbacks)
    return study


if __name__ == "__main__":
    print(sweep().best_params)
