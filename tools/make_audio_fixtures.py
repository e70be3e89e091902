#!/usr/bin/env python3
"""Encodes a known signal in each format that tokenmill-audio reads. Needs ffmpeg with libopus, LAME and libvpx.

The signal is `sweep` in crates/audio/tests/common/mod.rs. espeak-ng speaks one clip of Spanish.
"""

import argparse
import subprocess
from pathlib import Path

SWEEP = "0.5*sin(2*PI*(200*t+300*t*t))"
AAC = "-b:a 80k -aac_coder fast -aac_pns 0 -aac_tns 0"
OPUS = "-ar 48000 -c:a libopus"
VIDEO = "-f lavfi -i color=s=32x32:r=5:d=1 -map 1:v -map 0:a"
COVER = "-f lavfi -i testsrc=s=64x64:r=1:d=1 -map 0:a -map 1:v -c:v mjpeg -disposition:v attached_pic"

# A name that starts with "piped" is written to a pipe, where ffmpeg cannot go back to fill in lengths.
FILES = {
    "mulaw.wav": "-ar 8000 -c:a pcm_mulaw",
    "alaw.wav": "-ar 8000 -c:a pcm_alaw",
    "rf64.wav": "-ar 8000 -rf64 always",
    "ms-adpcm.wav": "-ar 8000 -c:a adpcm_ms",
    "ima-adpcm.wav": "-ar 8000 -ac 2 -c:a adpcm_ima_wav",
    "mp3.wav": "-ar 16000 -c:a libmp3lame -q:a 4",
    "pcm.aiff": "-ar 8000 -metadata title=Sweep -write_id3v2 1",
    "piped.aiff": "-ar 8000 -c:a pcm_s16le -f aiff",
    "ima4.aiff": "-ar 8000 -c:a adpcm_ima_qt",
    "pcm.caf": "-ar 8000 -c:a pcm_s24le",
    "piped.caf": "-ar 8000 -c:a pcm_mulaw -f caf",
    "alac.caf": "-ar 8000 -c:a alac -sample_fmt s16p",
    "opus.caf": f"{OPUS} -b:a 32k",
    "stereo.flac": "-ar 22050 -ac 2 -sample_fmt s16",
    "piped.flac": "-ar 16000 -sample_fmt s16 -f flac",
    "cover.mp3": f"{COVER} -ar 44100 -ac 2 -q:a 4",
    "piped.mp3": "-ar 16000 -q:a 4 -write_xing 0 -f mp3",
    "aac.m4a": "-ar 44100 -ac 2 -b:a 64k",
    "faststart.m4a": "-ar 16000 -b:a 48k -movflags faststart",
    "alac.m4a": "-ar 16000 -c:a alac -sample_fmt s16p",
    "video.mp4": f"{VIDEO} -c:v mpeg4 -ar 48000 {AAC}",
    "video.mov": f"{VIDEO} -c:v mpeg4 -ar 48000 {AAC}",
    "opus.mp4": f"{OPUS} -b:a 32k",
    "piped.mp4": f"{VIDEO} -c:v mpeg4 -ar 48000 {AAC} -movflags empty_moov -frag_duration 300000 -f mp4",
    "safari.mp4": f"-ar 48000 {AAC} -movflags empty_moov+default_base_moof -frag_duration 300000",
    "adts.aac": f"-ar 32000 {AAC}",
    "vorbis.ogg": "-ar 44100 -ac 2 -c:a libvorbis -page_duration 200000",
    "flac.ogg": "-ar 8000 -c:a flac -sample_fmt s16 -page_duration 200000",
    "silk.opus": f"{OPUS} -application voip -b:a 12k -cutoff 8000 -frame_duration 60 -page_duration 200000",
    "hybrid.opus": f"{OPUS} -application voip -b:a 20k -cutoff 20000 -page_duration 200000",
    "celt.opus": f"{OPUS} -ac 2 -application lowdelay -b:a 64k -frame_duration 120 -page_duration 200000",
    "piped.webm": f"{OPUS} -b:a 32k -live 1 -cluster_time_limit 300 -f webm",
    "video.webm": f"{VIDEO} -c:v libvpx {OPUS} -ac 2 -b:a 48k",
    "vorbis.webm": "-ar 16000 -c:a libvorbis",
    "sowt.mov": "-ar 8000 -c:a pcm_s16le",
    "in24.mov": "-ar 8000 -c:a pcm_s24be",
    "late.mp4": f"{VIDEO} -c:v mpeg4 -af asetpts=PTS+2/TB -ar 16000 {AAC}",
    "late.webm": f"{VIDEO} -c:v libvpx -af asetpts=PTS+2/TB {OPUS} -b:a 32k",
    "ac3.mp4": "-t 0.1 -ar 48000 -c:a ac3 -b:a 32k",
    "mute.mp4": f"{VIDEO} -an -c:v mpeg4",
    "mute.webm": f"{VIDEO} -an -c:v libvpx",
}

# Each has the signal as its second sound track. The first is given here.
TONE = "0.25*sin(2*PI*2000*t)"
SECOND_IS_DEFAULT = "-disposition:a:0 0 -disposition:a:1 default"
TWO_TRACKS = {
    "second.mp4": (TONE, SECOND_IS_DEFAULT),
    "second.webm": (TONE, SECOND_IS_DEFAULT),
    "both.webm": (TONE, "-disposition:a:0 default -disposition:a:1 default"),
    "both.opus": (TONE, ""),
    "silent-first.mp4": ("0", "-disposition:a:0 default -disposition:a:1 0"),
}
GREETING = "Hola, buenos días a todos. Bienvenidos a la reunión de hoy."


def write_extras(folder: Path) -> None:
    for name, (first, options) in TWO_TRACKS.items():
        sources = [word for signal in (first, SWEEP) for word in ("-f", "lavfi", "-i", f"aevalsrc={signal}:s=48000:d=0.5")]
        encoding = f"-map 0 -map 1 {OPUS} -b:a 16k {options} -fflags +bitexact".split()
        subprocess.check_call(["ffmpeg", "-v", "error", "-y", *sources, *encoding, str(folder / name)])
    spoken = subprocess.check_output(["espeak-ng", "-v", "es", "-s", "150", "--stdout", GREETING])
    encoding = f"{OPUS} -b:a 14k -fflags +bitexact".split()
    subprocess.run(["ffmpeg", "-v", "error", "-y", "-i", "-", *encoding, str(folder / "spanish.opus")], input=spoken, check=True)
    decoding = ["-i", str(folder / "ima4.aiff"), "-fflags", "+bitexact", "-metadata_header_padding", "0"]
    subprocess.check_call(["ffmpeg", "-v", "error", "-y", *decoding, str(folder / "ima4-ffmpeg.flac")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).parent.parent / "crates/audio/tests/fixtures")
    parser.add_argument("recording", nargs="?", help="encode this in place of the signal")
    args = parser.parse_args()
    folder = args.folder
    folder.mkdir(parents=True, exist_ok=True)
    # Tests build WAV files of the signal themselves.
    files = FILES | {"plain.wav": "-ar 16000 -ac 1", "deep.wav": "-ar 96000 -c:a pcm_s24le"} if args.recording else FILES
    for name, options in files.items():
        signal = f"{SWEEP}|{SWEEP}" if "-ac 2" in options else SWEEP
        source = ["-i", args.recording] if args.recording else ["-f", "lavfi", "-i", f"aevalsrc={signal}:s=48000:d=1"]
        command = ["ffmpeg", "-v", "error", "-y", *source, *options.split(), "-fflags", "+bitexact"]
        if name.startswith("piped"):
            (folder / name).write_bytes(subprocess.check_output([*command, "-"]))
        else:
            subprocess.check_call([*command, str(folder / name)])
    if not args.recording:
        write_extras(folder)
    # The speech modes do not keep the waveform, so they are also checked against what libopus decodes.
    for mode in ("silk", "hybrid"):
        decode = ["ffmpeg", "-v", "error", "-y", "-c:a", "libopus", "-i", str(folder / f"{mode}.opus")]
        subprocess.check_call([*decode, "-af", "aresample=16000:resampler=soxr", str(folder / f"{mode}-libopus.flac")])


if __name__ == "__main__":
    main()
