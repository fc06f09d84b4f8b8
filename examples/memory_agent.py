"""An agent that must remember. A sign at the start of a corridor says which way to turn at its end.

The agent acts a step at a time, with `mems`. It then learns from each stretch of steps in one call, in which `resets`
keeps the episodes apart. Without memory it can only guess, for a return of 0.5.
"""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical

from transformers_xl import Memory, TransfoXLConfig, TransfoXLModel

CORRIDORS, STEPS, UPDATES, WIDTH = 64, 12, 50, 32
SHORTEST, LONGEST = 3, 6


class Corridors:
    """Many episodes side by side. Each starts again as soon as it ends."""

    def __init__(self) -> None:
        self.sign = self.steps_left = torch.zeros(CORRIDORS, dtype=torch.long)

    def observe(self) -> tuple[Tensor, Tensor]:
        """What the agent sees [B, 3] (left sign, right sign, the end), and where an episode starts [B]."""
        starts = self.steps_left == 0
        self.sign = torch.where(starts, torch.randint(2, (CORRIDORS,)), self.sign)
        self.steps_left = torch.where(starts, torch.randint(SHORTEST, LONGEST + 1, (CORRIDORS,)), self.steps_left)
        seen = [starts & (self.sign == 0), starts & (self.sign == 1), self.steps_left == 1]
        return torch.stack(seen, dim=-1).float(), starts

    def act(self, turns: Tensor) -> tuple[Tensor, Tensor]:
        """The rewards [B], and where an episode has ended [B]."""
        self.steps_left = self.steps_left - 1
        ends = self.steps_left == 0
        return (ends & (turns == self.sign)).float(), ends


class Agent(nn.Module):
    def __init__(self, remembers: bool) -> None:
        super().__init__()
        sizes = {"d_model": WIDTH, "d_embed": WIDTH, "n_layer": 1, "n_head": 2, "d_head": 16, "d_inner": 64}
        config = TransfoXLConfig(vocab_size=1, mem_len=LONGEST, zero_init_mems=False, dropout=0.0, **sizes)
        self.encoder, self.core, self.policy = nn.Linear(3, WIDTH), TransfoXLModel(config), nn.Linear(WIDTH, 2)
        self.remembers = remembers

    def forward(self, seen: Tensor, starts: Tensor, mems: Memory | None) -> tuple[Categorical, Memory]:
        resets = starts if self.remembers else torch.ones_like(starts)
        output = self.core(inputs_embeds=self.encoder(seen), resets=resets, mems=mems)
        return Categorical(logits=self.policy(output.last_hidden_state)), output.mems


def train(remembers: bool) -> float:
    """REINFORCE. Returns the mean return of the last stretch's episodes."""
    torch.manual_seed(0)
    agent, world, mems = Agent(remembers).eval(), Corridors(), None
    optimizer = torch.optim.Adam(agent.parameters(), 3e-3)
    for _ in range(UPDATES):
        first_mems, steps = mems, []
        with torch.no_grad():
            for _ in range(STEPS):
                seen, starts = world.observe()
                policy, mems = agent(seen[:, None], starts[:, None], mems)
                turns = policy.sample()[:, 0]
                steps.append((seen, starts, turns, *world.act(turns)))
        seen, starts, turns, rewards, ends = (torch.stack(part, dim=1) for part in zip(*steps, strict=True))
        policy, _ = agent(seen, starts, first_mems)
        mean_return = rewards[ends].mean()
        (-policy.log_prob(turns) * (rewards - mean_return))[ends].mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return float(mean_return)


if __name__ == "__main__":
    print(f"Mean return with memory: {train(remembers=True):.2f}")
    print(f"Mean return without: {train(remembers=False):.2f}")
