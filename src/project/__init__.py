"""Your code. Train it with: python src/train.py dataset=project"""
