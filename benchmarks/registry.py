"""A registry's accuracy on labelled tracks, and its speed, size and durability on simulated ones.

python benchmarks/registry.py accuracy FEATURES.npz…    # each with `track` and `person`
python benchmarks/registry.py live KEYFRAMES.npz…       # the same, with `time` and `box`
python benchmarks/registry.py speed|month|kills
python benchmarks/registry.py crowd [MINUTES [TRACKS]]  # 4 cameras; TRACKS in view, by default 20

All times are CPU times, which exclude waiting for the disk.

`live` replays keyframes, about two a second for each track, in one call a second. A refit's result
is withheld for as many seconds as it took. A track's first identity is "right" if it is, or is
later merged into, the final identity of most of the person's other tracks, and "right at once" if
no merge is needed. Tracks are scored by the person in their first labelled keyframe. The baseline
assigns each new track to the nearest centroid that is not in view in its camera, or else to a new
one, at the cosine threshold that gives the best IDF1 over all the files.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import Executor, Future
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from tfusion_plugin import Registry, Sightings, identify
from tfusion_plugin.arrays import l2_normalize
from tfusion_plugin.data.simulator import Site, simulate
from tfusion_plugin.linking.metrics import compute_idf1
from tfusion_plugin.registry.config import DAY
from tfusion_plugin.registry.live import LiveLinker

TRACK_TIMEOUT = 1.5
"""Seconds after its last keyframe at which a replayed track is reported as ended."""


def split_by_track_end(rows, track_count=1):
    """Split the row indices into batches of `track_count` tracks, sorted by the tracks' ends."""
    table = pd.DataFrame(
        {"camera": rows.camera, "track": rows.track, "time": rows.get_timestamps()}
    )
    groups = table.groupby(["camera", "track"])
    track = groups.ngroup().to_numpy()
    order = np.lexsort((track, groups["time"].transform("max")))
    boundaries = np.flatnonzero(np.diff(track[order])) + 1
    return np.split(order, boundaries[track_count - 1 :: track_count])


def add_batches(registry, rows, batches):
    """Return each row's identity as `add` first gave it, and each batch's seconds."""
    identity, seconds = np.full(len(rows), -1), []
    for batch in batches:
        sightings, start = rows.take(batch), time.process_time()
        identity[batch] = registry.add(sightings)
        seconds.append(time.process_time() - start)
    return identity, np.array(seconds)


def read_memory_megabytes():
    """Read the resident set size from Linux's /proc."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def measure_accuracy(directory, *files):
    for index, file in enumerate(files):
        rows = Sightings.load(file)
        unlabelled = replace(rows, person=None)
        with Registry(directory / f"{index}.db") as registry:
            first = add_batches(registry, unlabelled, split_by_track_end(rows))[0]
            final = registry.add(unlabelled)
        scores = [
            compute_idf1(rows.person, i) for i in (identify(unlabelled).identity, final, first)
        ]
        print(
            f"{Path(file).stem}: IDF1 of link {scores[0]:.3f}, final {scores[1]:.3f},",
            f"of first identities {scores[2]:.3f}; {(first == final).mean():.1%} are unchanged",
        )


class ReplayExecutor(Executor):
    """Runs each job at once, and completes its future after as much replayed time as it took."""

    def __init__(self):
        self.now, self.cpu_seconds, self.job, self.is_immediate = 0.0, 0.0, None, False

    def submit(self, function, *arguments, **options):
        start, future = time.process_time(), Future()
        result = function(*arguments, **options)
        self.cpu_seconds += (seconds := time.process_time() - start)
        self.job = self.now + seconds, future, result
        self.advance_time(self.now)
        return future

    def advance_time(self, now):
        self.now = now
        if self.job and (self.job[0] <= now or self.is_immediate):
            (_, future, result), self.job = self.job, None
            future.set_result(result)


def run_update(linker, executor, second, keyframes, ended):
    """Return one call's events, and its CPU seconds without those of a refit."""
    executor.advance_time(second)
    start = time.process_time() - executor.cpu_seconds
    events = linker.update(keyframes, ended)
    return events, time.process_time() - executor.cpu_seconds - start


def schedule_keyframes(rows):
    """Tabulate each row's track, the call that brings it, and the call that ends its track."""
    timestamp = rows.get_timestamps()
    table = pd.DataFrame({"camera": rows.camera, "id": rows.track, "person": rows.person})
    table["time"] = timestamp - timestamp.min()
    groups = table.groupby(["camera", "id"])
    end = np.ceil(groups["time"].transform("max") + TRACK_TIMEOUT)
    return table.assign(track=groups.ngroup(), call=np.ceil(table["time"]), end=end)


def replay_live(path, rows, table):
    """Return the rows' identities, the tracks' first events, and the calls' CPU seconds.

    The identities are those last reported when the row arrived, those before `finish`, and those
    after it. A first event's `merged` identity is the final one of the track's first keyframe.
    """
    executor, events, seconds = ReplayExecutor(), [], []
    displayed, rows = np.full(len(rows), -1), replace(rows, person=None)
    with Registry(path) as registry, LiveLinker(registry, executor=executor) as linker:
        for call in range(int(table["end"].max()) + 1):
            new = table[table["call"] == call]
            ended = table[table["end"] == call][["camera", "id"]].drop_duplicates().to_numpy()
            result = run_update(linker, executor, call, rows.take(new.index.to_numpy()), ended)
            events += [event | {"call": call} for event in result[0]]
            seconds.append(result[1])
            identities = linker.identities
            keys = zip(new["camera"].astype(str), new["id"].astype(str), strict=True)
            displayed[new.index] = [identities[key] for key in keys]
            by_camera = [
                (key[0], identity) for key, identity in identities.items() if identity >= 0
            ]
            assert len({*by_camera}) == len(by_camera), "two tracks in view share an identity"
        before_finish = registry.add(rows)
        executor.is_immediate = True
        executor.advance_time(executor.now)
        linker.finish()
        final = registry.add(rows)
    return displayed, before_finish, final, pd.DataFrame(events), np.array(seconds), executor


def replay_baseline(rows, table, threshold):
    """Assign each track by its first call's keyframes, and update the centroids with all."""
    vectors, identity = l2_normalize(rows.features), {}
    sums, calls = np.zeros((table["track"].max() + 1, vectors.shape[1])), table.groupby("call")
    tracks = table.drop_duplicates("track").set_index("track")
    for call, new in calls:
        for track, indices in new.groupby("track").groups.items():
            query = vectors[indices].sum(0)
            if track not in identity:
                cosine = l2_normalize(sums) @ query / np.linalg.norm(query)
                is_open = (tracks["camera"] == tracks["camera"][track]) & (tracks["end"] >= call)
                cosine[[identity[t] for t in tracks.index[is_open] if t in identity]] = -1
                identity[track] = cosine.argmax() if cosine.max() > threshold else track
            sums[identity[track]] += query
    return table["track"].map(identity).to_numpy()


def score_first_identities(table, first, final):
    """Return the fractions of the tracks that are right, and right at once."""
    rows = table.assign(first=first, final=final).sort_values("time", kind="stable")
    # An identity is merged into the final one of most keyframes that were reported under it first.
    leading = rows[rows["call"] == rows.groupby("track")["call"].transform("min")]
    founders = leading.drop_duplicates("first").set_index("first")["final"]
    labelled, is_right = rows[rows["person"] >= 0], []
    for track in labelled.drop_duplicates("track").itertuples():
        same_person = labelled[labelled["person"] == track.person]
        others = same_person[same_person["track"] != track.track]
        expected = (others if len(others) else same_person)["final"].mode()[0]
        identity = leading["first"][leading["track"] == track.track].iloc[0]
        merged = identity if identity in final else founders[identity]
        is_right.append([merged == expected >= 0, identity == expected >= 0])
    return np.mean(is_right, axis=0)


def score_rows(person, identity):
    """Compute IDF1, counting a labelled row without an identity as one error."""
    return compute_idf1(person, identity) * (1 + (identity[person >= 0] >= 0).mean()) / 2


def measure_live(directory, *files):
    sites = {Path(file).stem: Sightings.load(file) for file in files}
    tables = {name: schedule_keyframes(rows) for name, rows in sites.items()}

    def score_threshold(threshold):
        identities = {name: replay_baseline(sites[name], tables[name], threshold) for name in sites}
        return sum(score_rows(sites[name].person, identities[name]) for name in sites)

    threshold, results = max(np.arange(0.4, 0.9, 0.05), key=score_threshold), {}
    for index, (name, rows) in enumerate(sites.items()):
        table, baseline = tables[name], replay_baseline(rows, tables[name], threshold)
        displayed, before_finish, final, events, seconds, executor = replay_live(
            directory / f"{index}.db", rows, table
        )
        provisional = events[events["event"] == "provisional"]
        first_call = provisional.groupby(["camera", "track"])["call"].min().to_numpy()
        delay = first_call - table.groupby(["camera", "id"])["time"].min().to_numpy()
        right, right_at_once = score_first_identities(table, displayed, final)
        results[name] = {
            "tracks": len(delay),
            "longest delay, s": delay.max(),
            "right": right,
            "right at once": right_at_once,
            "right, baseline": score_first_identities(table, baseline, baseline)[0],
            "revisions per track": len(provisional) / len(delay) - 1,
            "IDF1 as displayed": score_rows(rows.person, displayed),
            "IDF1 before finish": score_rows(rows.person, before_finish),
            "IDF1 final": score_rows(rows.person, final),
            "IDF1 identify": score_rows(rows.person, identify(replace(rows, person=None)).identity),
            "IDF1 baseline": score_rows(rows.person, baseline),
            "people": len({*final} - {-1}),
            "people, true": len({*rows.person[rows.person >= 0]}),
            "median call, s": np.median(seconds),
            "slowest call, s": seconds.max(),
            "refits in total, s": executor.cpu_seconds,
        }
    print(f"baseline threshold {threshold:.2f}\n{pd.DataFrame(results).round(3)}")


def generate_crowd(second_count, track_count, person_count=300):
    """Yield each second's keyframes and ended tracks, with `track_count` tracks of 10 to 30 s.

    A person walks through the four cameras in turn, and is then replaced by another of the pool.
    """
    rng = np.random.default_rng(0)
    appearance, lighting = rng.normal(size=(person_count, 512)), rng.normal(size=(4, 512))
    person, camera = np.arange(track_count), np.arange(track_count) % 4
    start, end, track = np.zeros(track_count), rng.integers(3, 30, track_count), person.copy()
    top, pose = rng.uniform(0, 500, track_count), rng.normal(size=(track_count, 512))
    for second in range(second_count):
        slot = np.tile(np.arange(track_count), 2)
        timestamp = second + np.repeat([0, 0.5], track_count)
        pose = 0.9 * pose + 0.44 * rng.normal(size=pose.shape)
        features = (appearance[person] + 0.3 * lighting[camera] + pose + 1)[slot]
        features += 0.5 * rng.normal(size=features.shape)
        left = 1200 * (timestamp - start[slot]) / (end + 1 - start)[slot]
        box = np.column_stack([left, top[slot], np.tile([60, 150], (len(slot), 1))])
        keyframes = Sightings(
            features, camera[slot], timestamp, person=person[slot], track=track[slot], box=box
        )
        ending = np.flatnonzero(end == second)
        yield keyframes, [*zip(camera[ending], track[ending], strict=True)]
        for index in ending:
            camera[index], track[index] = (camera[index] + 1) % 4, track.max() + 1
            start[index], end[index] = second + 1, second + rng.integers(10, 30)
            top[index], pose[index] = rng.uniform(0, 500), rng.normal(size=512)
            if camera[index] == 0:
                person[index] = rng.choice(np.setdiff1d(np.arange(person_count), person))


def measure_crowd(directory, minutes=60, track_count=20):
    """Print the cost of `LiveLinker.update` and the process's memory, for every five minutes."""
    executor, seconds, pairs, path = ReplayExecutor(), [], [], directory / "site.db"
    with Registry(path) as registry, LiveLinker(registry, executor=executor) as linker:
        for second, (rows, ended) in enumerate(generate_crowd(60 * int(minutes), int(track_count))):
            seconds.append(run_update(linker, executor, second, rows, ended)[1])
            identities, keys = linker.identities, np.stack([rows.camera, rows.track], 1).astype(str)
            labelled = zip(rows.person, map(tuple, keys), strict=True)
            pairs += [(person, identities[key]) for person, key in labelled if key in identities]
            if (second + 1) % 300 == 0:
                median, p99, maximum = np.quantile(seconds, [0.5, 0.99, 1])
                print(
                    f"minute {(second + 1) // 60}: median call {median:.3f} s, 99% {p99:.3f} s,",
                    f"max {maximum:.3f} s; refits {executor.cpu_seconds:.0f} s in total;",
                    f"IDF1 as displayed {compute_idf1(*np.transpose(pairs)):.3f};",
                    f"{read_memory_megabytes():.0f} MB of memory,",
                    f"{path.stat().st_size / 1e6:.0f} MB of file",
                    flush=True,
                )
                seconds, pairs = [], []


def measure_speed(directory, stored_count=100_000, added_count=4100):
    """Time insertions into a large registry. The single tracks are enough to cause a refit."""
    person_count = (stored_count + 2 * added_count) // 3
    site = Site(cameras=20, people=person_count, duration=7 * DAY, dimensions=512)
    rows = simulate(replace(site, images=2, noise=1.4))
    tracks = split_by_track_end(rows)

    def add_tracks(start, stop, size):
        batches = [
            np.concatenate(tracks[i : min(i + size, stop)]) for i in range(start, stop, size)
        ]
        return add_batches(registry, rows, batches)[1]

    with Registry(directory / "site.db") as registry:
        count = len(tracks) - 2 * added_count
        rate = count / add_tracks(0, count, 12_000).sum()
        print(f"filling, 12,000 at a time: {rate:.0f} tracks a second", flush=True)
        rate = added_count / add_tracks(count, count + added_count, 500).sum()
        print(f"500 at a time, with {count} stored: {rate:.0f} tracks a second")
        seconds = add_tracks(count + added_count, len(tracks), 1)
        median, p99, maximum = 1000 * np.quantile(seconds, [0.5, 0.99, 1])
        print(f"one track: median {median:.0f} ms, 99% within {p99:.0f} ms, max {maximum:.0f} ms")
    with Registry(directory / "site.db") as registry:
        print(f"opening, and one track: {add_batches(registry, rows, tracks[-1:])[1][0]:.1f} s")


def measure_month(directory, daily_count=300):
    """Add eight batches a day, under a retention period of a week."""
    rows = simulate(Site(people=28 * daily_count, duration=28 * DAY, dimensions=512, noise=1.4))
    batches, path = split_by_track_end(rows, 3 * daily_count // 8), directory / "site.db"
    with Registry(path, retention="7 days") as registry:
        for week, indices in enumerate(np.array_split(np.arange(len(batches)), 4), 1):
            seconds = add_batches(registry, rows, [batches[i] for i in indices])[1].sum()
            print(
                f"week {week}: {seconds:.1f} s, {len(registry)} tracks stored,",
                f"{read_memory_megabytes():.0f} MB of memory,",
                f"{path.stat().st_size / 1e6:.1f} MB of file",
                flush=True,
            )


def measure_kills(directory, kill_count=20):
    """Kill `live` at random moments, and give it the whole input again after each."""
    rows, rng = simulate(Site(people=250, noise=1.4)), np.random.default_rng(0)
    tracks = [rows.take(batch) for batch in split_by_track_end(rows)]
    with (lines := directory / "lines.jsonl").open("w") as file:
        for track in tracks:
            labels = {"camera": int(track.camera[0]), "track": int(track.track[0])}
            columns = {"time": track.time.tolist(), "features": track.features.tolist()}
            print(json.dumps(labels | columns), file=file)

    def run_live(path, kill_line=np.inf):
        command = [sys.executable, "-m", "tfusion_plugin", "live", path, "--input", lines]
        reported = {}
        with subprocess.Popen([*command, "--after", "0"], stdout=subprocess.PIPE) as process:
            for event in map(json.loads, process.stdout):
                reported[int(event["track"])] = event.get("identity", event.get("new"))
                if event.get("lines") == [kill_line]:
                    time.sleep(rng.uniform(0, 0.1))
                    process.kill()
        return reported

    def read_history(path):
        with Registry(path) as registry:
            sightings, identities = registry.read()
            track = sightings.track.astype(int).tolist()
            return identities.identity.tolist(), track, registry.changes()

    lost_count = 0
    for kill_line in np.sort(rng.integers(1, len(tracks), kill_count)).tolist():
        reported = run_live(directory / "killed.db", kill_line)
        identity, track, changes = read_history(directory / "killed.db")
        valid = {*zip(track, identity, strict=True)}
        valid |= {*zip(changes["track"].astype(int), changes["old"], strict=True)}
        lost_count += len(reported.items() - valid)
    is_same = run_live(directory / "killed.db") == run_live(directory / "reference.db")
    track = read_history(directory / "killed.db")[1]
    duplicate_count = len(track) - len({*track})
    print(f"{kill_count} kills: {lost_count} identities lost, {duplicate_count} duplicate tracks")
    print(f"the identities are {'' if is_same else 'not '}those of a run without kills")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary_directory:
        globals()[f"measure_{sys.argv[1]}"](Path(temporary_directory), *sys.argv[2:])
