"""A recommender under Lightning, with sparse gradients."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

import idxc


class Ratings(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.users = torch.nn.Embedding(50, 8, sparse=True)
        self.items = torch.nn.Embedding(30, 8, sparse=True)

    def forward(self, user, item):
        return (self.users(user) * self.items(item)).sum(1)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses = Ratings(), []
        # The network, and not the task: Dynamo cannot trace `self.log`.
        self.network.compile(backend="idxc")

    def training_step(self, batch):
        user, item, rating = batch
        loss = torch.nn.functional.mse_loss(self.network(user, item), rating)
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return idxc.optim.Adagrad(self.parameters(), lr=0.3)


torch.manual_seed(0)
user, item = torch.randint(50, (1024,)), torch.randint(30, (1024,))
loader = DataLoader(TensorDataset(user, item, (user % 3 + item % 2).float()), batch_size=128)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(max_epochs=8, devices=1, **quiet).fit(task := Task(), loader)
print(f"loss {task.losses[0]:.4f} -> {task.losses[-1]:.4f}")
