"""Write a model as safetensors: python src/export.py checkpoint=outputs/<run>"""

from samestep.commands.main import main
from samestep.config.job import Job, Result


def run(job: Job) -> Result:
    from samestep.commands.export import export  # not at the top: --help should not wait for torch

    return export(job)


if __name__ == "__main__":
    main(run, config_name="export")
