"""Train, or continue training: python src/train.py dataset=roads trainer.devices=2"""

from samestep.run.cli import train

if __name__ == "__main__":
    train()
