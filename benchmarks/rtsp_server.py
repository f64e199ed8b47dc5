"""A MediaMTX server on loopback that plays video files as password-protected RTSP streams."""

import json
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import av

USER, PASSWORD = "viewer", "s3cret-w0rd"
START_TIMEOUT_SECONDS = 30


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RtspServer:
    """Publishes each of `videos` in a loop under its name. It can be stopped and started again."""

    def __init__(self, program: str, videos: dict[str, Path], directory: Path) -> None:
        self.videos, self.port = videos, find_free_port()
        permissions = [{"action": "publish"}, {"action": "read"}]
        config = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {
            "logLevel": "error",
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": USER, "pass": PASSWORD, "permissions": permissions}],
            "paths": {"all_others": {}},
        }
        (config_path := directory / "mediamtx.yml").write_text(json.dumps(config))
        self._command, self._directory = [program, config_path], directory
        self.is_paused = False
        """While True, the connections stay open but no video is sent."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def get_url(self, name: str, password: str = PASSWORD) -> str:
        return f"rtsp://{USER}:{password}@127.0.0.1:{self.port}/{name}"

    def start(self) -> None:
        self._process = subprocess.Popen(self._command, cwd=self._directory)
        self._stop, self._threads = threading.Event(), []
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self._is_listening():
            if time.monotonic() > deadline or self._process.poll() is not None:
                raise RuntimeError("mediamtx did not start")
            time.sleep(0.05)
        self.start_time = time.time()
        for name in self.videos:
            is_ready = threading.Event()
            self._threads.append(threading.Thread(target=self._publish, args=(name, is_ready)))
            self._threads[-1].start()
            is_ready.wait(START_TIMEOUT_SECONDS)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))

    def _publish(self, name: str, is_ready: threading.Event) -> None:
        options = {"rtsp_transport": "tcp"}
        with (
            suppress(av.FFmpegError),
            av.open(self.videos[name]) as source,
            av.open(self.get_url(name), "w", "rtsp", options) as target,
        ):
            stream, offset = source.streams.video[0], 0
            output = target.add_stream_from_template(stream)
            while True:
                for packet in filter(lambda packet: packet.size, source.demux(stream)):
                    packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                    due = self.start_time + float(packet.dts * stream.time_base)
                    if self._stop.wait(max(0, due - time.time())):
                        return
                    if not self.is_paused:
                        packet.stream = output
                        target.mux(packet)
                    is_ready.set()
                source.seek(0)
                offset += stream.duration
