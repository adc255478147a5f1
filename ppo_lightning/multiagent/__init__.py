"""PettingZoo's environments, here called games: several agents, who move at once or in turns."""
