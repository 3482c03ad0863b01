from .curves import gap_curves as gap_curves
from .curves import gap_distribution as gap_distribution
from .curves import label_cost as label_cost
from .figures import save as save
from .film import save_gif as save_gif
from .report import run_report as run_report
from .rewards import reward_picture as reward_picture
