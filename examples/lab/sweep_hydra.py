"""A Hydra app. Each job is a run, in the folder that Hydra makes for it.

python sweep_hydra.py --multirun optimizer.lr=0.1,1 model.hidden=8,64 seed=1,2,3
trackhub compare multirun --over seed
"""

import hydra
from hydra.core.hydra_config import HydraConfig
from sweep_task import TRAINING, build

import trackhub


@hydra.main(config_path=".", config_name="sweep_hydra", version_base=None)
def main(config):
    trainer, optimizer, evaluator = build(config.optimizer.lr, config.model.hidden, config.seed)
    job = HydraConfig.get()
    options = {"run_dir": job.runtime.output_dir, "name": ",".join(job.overrides.task) or "default", "params": config}
    with trackhub.setup_logging(trainer, optimizer, evaluator, log_every_iters=4, **options):
        trainer.run(TRAINING, max_epochs=config.epochs)
    return evaluator.state.metrics["loss"]  # For Hydra's sweeper plugins, which minimise it.


if __name__ == "__main__":
    main()
