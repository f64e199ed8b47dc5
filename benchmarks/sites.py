"""The simulated sites on which the default fusion is evaluated."""

from tfusion_plugin.data.simulator import Site

HOUR, DAY = 3600, 86_400

DEVELOPMENT = {
    "campus": Site(people=600, noise=1.4),
    "two doors": Site(cameras=2, people=400, visits=2, noise=1.4),
    "one image each": Site(people=250, visits=2, images=1, duration=1800, noise=1.3),
    "long tracks": Site(cameras=4, people=80, images=40, duration=1200, noise=1.5),
    "five minutes": Site(people=200, duration=300, transit=15, noise=1.3),
    "three months": Site(people=800, duration=90 * DAY, transit=120, noise=1.5),
    "weak features": Site(people=800, noise=2.0),
    "strong features": Site(people=600, noise=0.9),
    "rush hours": Site(people=800, rush=0.8, noise=1.4),
    "staff": Site(people=400, returning=1, duration=10 * HOUR, noise=1.2),
    "dawdlers": Site(people=600, spread=1.2, noise=1.4),
    "wrong clocks": Site(people=600, clock_offset=2 * HOUR, noise=1.4),
    "restarting clocks": Site(cameras=10, people=1200, recordings=6, clock_offset=300, noise=1.3),
    "200 cameras": Site(cameras=200, people=1500, visits=4, images=2, noise=1.3),
}

HELD_OUT = {
    "station": Site(cameras=8, people=500, images=1.2, rush=0.5, spread=0.3, noise=1.4, seed=11),
    "mall": Site(cameras=25, people=900, visits=5, spread=0.7, returning=0.3, noise=1.5, seed=12),
    "conveyor": Site(cameras=3, people=700, transit=600, spread=0.02, noise=1.7, seed=13),
    "corner shop": Site(cameras=3, people=60, images=6, duration=HOUR, noise=1.4, seed=14),
    "uniforms": Site(people=500, look_alikes=100, lighting=1.2, dimensions=256, noise=2, seed=15),
    "depot": Site(cameras=5, people=900, recordings=9, clock_offset=60, noise=1.5, seed=16),
}
"""No design choice or hyperparameter was selected on these sites."""
