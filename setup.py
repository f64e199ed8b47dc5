"""The package and what it needs. The tools' settings are in pyproject.toml."""

from setuptools import find_packages, setup

OURS = [
    "av>=19.2",
    "beautifulsoup4>=4.15",
    "gdown>=7.0",
    "jinja2>=3.1",
    "matplotlib>=3.11",
    "numpy>=2.6",
    "onnx>=1.24",
    "onnxruntime>=1.32",
    "pandas>=3.1",
    "pillow>=13.1",
    "pyyaml>=6.0",
    "safetensors>=0.8",
    "scikit-learn>=1.10",
    "scipy>=1.18",
    "tabulate>=0.10",
    "threadpoolctl>=3.8",
    "torch>=2.16",
    "tqdm>=4.70",
    "trackforge>=0.4",
    "yacs>=0.1.8",
]
# No version, so that an installed torchreid of either distribution stays. PyPI's declares none of
# the packages that it imports.
TORCHREID = [
    "torchreid",
    "h5py",
    "imageio",
    "opencv-python-headless",
    "six",
    "tensorboard",
    "torchvision",
]
ONNX = ["onnxscript>=0.7"]  # for the networks that only torch's newer exporter takes
TIMM = ["timm>=1.1"]


setup(
    name="tfusion_plugin",
    version="0.1.0",
    description="TFusion and Σ-net for torchreid: match people by appearance and transit times",
    license="MIT",
    python_requires=">=3.14",  # onnxruntime and h5py have no build for 3.15 yet
    packages=[*find_packages(include=["tfusion_plugin*"]), "tfusion_plugin.configs"],
    package_dir={"tfusion_plugin.configs": "configs"},
    package_data={"": ["*.yaml", "*.csv", "templates/*"]},
    install_requires=OURS + TORCHREID,
    extras_require={
        "faiss": ["faiss-cpu"],
        "onnx": ONNX,
        "timm": TIMM,
        "dev": [
            *ONNX,
            *TIMM,
            "faiss-cpu",
            "griffelib>=2.4",
            "hypothesis",
            "import-linter",
            "motmetrics",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "selenium",
            "setuptools",
        ],
    },
    entry_points={"console_scripts": ["tfusion = tfusion_plugin.cli:main"]},
)
