//! `tokenmill transcribe` on folders, with subtitles, live, and through ffmpeg.

use std::{fs, path::Path};

use tempfile::TempDir;

use crate::*;

fn audio(name: &str) -> String {
    format!("{}/../audio/tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn command(folder: &Path, args: &[&str]) -> Command {
    let mut command = tokenmill(&["transcribe", "-m", &tiny("whisper"), "--max-tokens", "24", "--no-fallback"]);
    command.args(args).current_dir(folder).env("PATH", "");
    command
}

fn transcribe(folder: &Path, args: &[&str]) -> Ran {
    feed(command(folder, args), "")
}

fn files_under(folder: &Path) -> Vec<String> {
    let files = walkdir::WalkDir::new(folder).sort_by_file_name().into_iter().map(|entry| entry.unwrap().into_path());
    let name = |path: PathBuf| path.strip_prefix(folder).unwrap().to_str().unwrap().replace('\\', "/");
    files.filter(|path| path.is_file()).map(name).collect()
}

#[test]
fn a_folder_gets_a_file_for_each_recording_and_none_is_made_twice() {
    let root = TempDir::new().unwrap();
    let root = root.path();
    let speech = fs::read(tiny("qwen3_asr/audio.wav")).unwrap();
    let other = fs::read(audio("cover.mp3")).unwrap();
    fs::create_dir_all(root.join("talks/day.2")).unwrap();
    for (name, bytes) in [
        ("a.WAV", &speech[..]),
        ("a.mp3", &other),
        ("cut.wav", &speech[..160_044]),
        ("day.2/b.v1.wav", &speech),
        ("unnamed", &other),
        ("._a.wav", b"metadata"),
        ("notes.md", b"Notes"),
    ] {
        fs::write(root.join("talks").join(name), bytes).unwrap();
    }
    let run = || transcribe(root, &["talks", "--format", "srt", "--output-dir", "subs"]);
    let first = run();
    assert_eq!((first.code, &*first.stdout), (Some(1), ""));
    assert!(["cut.wav is truncated", "notes.md", "5/5"].iter().all(|it| first.stderr.contains(it)), "{}", first.stderr);
    assert_eq!(files_under(&root.join("subs")), ["a.WAV.srt", "a.mp3.srt", "day.2/b.v1.srt", "unnamed.srt"]);
    let alone = transcribe(root, &["talks/a.WAV", "--format", "srt"]);
    assert_eq!(fs::read_to_string(root.join("subs/day.2/b.v1.srt")).unwrap(), alone.text());

    fs::write(root.join("subs/a.WAV.srt"), "corrected").unwrap();
    fs::write(root.join("talks/cut.wav"), &speech).unwrap();
    let second = run();
    assert!(second.text().is_empty() && second.stderr.contains("4 of 5 done"), "{}", second.stderr);
    assert_eq!(fs::read_to_string(root.join("subs/cut.srt")).unwrap(), alone.text());
    assert_eq!(fs::read_to_string(root.join("subs/a.WAV.srt")).unwrap(), "corrected");

    assert_eq!(transcribe(root, &["talks", "--json"]).text().lines().count(), 5);
    transcribe(root, &["subs", "-o", "more"]).refused(1, "no recordings");
    transcribe(root, &["-", "-o", "more"]).refused(2, "stdin");
    transcribe(root, &["talks/a.WAV", "talks/day.2/../a.WAV", "-o", "more"]).refused(2, "both be written");
}

#[test]
#[cfg(unix)]
fn another_recording_of_the_same_name_is_not_taken_for_done() {
    let root = TempDir::new().unwrap();
    let root = root.path();
    fs::copy(tiny("qwen3_asr/audio.wav"), root.join("a.wav")).unwrap();
    fs::copy(audio("cover.mp3"), root.join("a.mp3")).unwrap();
    transcribe(root, &["a.wav", "-o", "subs"]).text();
    let written = fs::read(root.join("subs/a.txt")).unwrap();
    let other = transcribe(root, &["a.mp3", "-o", "subs"]);
    let has_attributes = xattr::set(root.join("a.wav"), "user.test", b"1").is_ok();
    assert_eq!(other.code == Some(1) && other.stderr.contains("from another recording"), has_attributes);
    assert_eq!(fs::read(root.join("subs/a.txt")).unwrap(), written);
}

#[test]
#[cfg(unix)]
fn subtitles_are_as_private_as_their_recording() {
    use std::os::unix::fs::PermissionsExt;
    let root = TempDir::new().unwrap();
    fs::copy(tiny("qwen3_asr/audio.wav"), root.path().join("a.wav")).unwrap();
    fs::set_permissions(root.path().join("a.wav"), PermissionsExt::from_mode(0o600)).unwrap();
    transcribe(root.path(), &["a.wav", "-o", "."]).text();
    assert_eq!(root.path().join("a.txt").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn words_give_json_its_times_and_subtitles_their_lines() {
    let run = |args: &[&str]| transcribe(Path::new("."), &[&[&*tiny("qwen3_asr/audio.wav")], args].concat());
    assert!(run(&["--json"]).json()["segments"][0]["words"].is_null());
    let segment = run(&["--json", "--word-timestamps"]).json()["segments"][0].take();
    assert_eq!(segment["words"][0]["start"], segment["start"]);

    let cues = |args: &[&str]| run(&[&["--format", "srt"], args].concat()).text().matches(" --> ").count();
    assert_eq!(cues(&["--max-line-width", "1"]), cues(&[]));
    run(&["--max-line-width", "42"]).refused(2, "--format srt");
    run(&["--word-timestamps"]).refused(2, "--format json");
    run(&["--live", "--format", "vtt"]).refused(2, "text or json");
}

#[test]
fn live_words_come_while_the_pipe_is_open() {
    let mut child = command(Path::new("."), &["--live", "--json", "-"]).spawn().unwrap();
    let mut wav = fs::read(tiny("qwen3_asr/audio.wav")).unwrap();
    wav[40..44].fill(255);
    let mut pipe = child.stdin.take().unwrap();
    pipe.write_all(&wav).unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(child.stdout.take().unwrap()));
    let first: Value = serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap();
    assert_eq!(first["words"][0]["start"], first["start"]);
    drop(pipe);
    lines.for_each(drop);
    assert!(child.wait().unwrap().success());
}

#[test]
fn without_ffmpeg_it_is_named_as_the_remedy() {
    transcribe(Path::new("."), &[&audio("ac3.mp4")]).refused(1, "ffmpeg on the PATH");
}

#[test]
#[ignore = "needs ffmpeg"]
fn ffmpeg_reads_what_the_library_cannot_from_a_file_or_a_pipe() {
    let root = TempDir::new().unwrap();
    let root = root.path();
    let speech = tiny("qwen3_asr/audio.wav");
    let make = |name: &str, options: &str| {
        let mut ffmpeg = Command::new("ffmpeg");
        ffmpeg.args(["-v", "error", "-i", &speech]).args(options.split_whitespace()).arg(root.join(name));
        assert!(ffmpeg.status().unwrap().success());
    };
    let run = |args: &[&str], stdin: &[u8]| {
        let mut command = command(root, &[&["--json"], args].concat());
        command.env("PATH", std::env::var_os("PATH").unwrap());
        feed(command, stdin)
    };
    for (name, options) in
        [("a.ts", ""), ("a.m2ts", ""), ("a.avi", ""), ("a.ac3", ""), ("surround.m4a", "-ac 6"), ("a.wv", "")]
    {
        make(name, options);
        let [from_file, from_pipe] =
            [run(&[name], b"").json(), run(&["-"], &fs::read(root.join(name)).unwrap()).json()];
        assert!((from_file["seconds"].as_f64().unwrap() - 9.4).abs() < 0.3, "{from_file}");
        assert_eq!(from_file["output_ids"], from_pipe["output_ids"], "{name}");
    }

    // The first track is silent, and the speech starts two seconds after the picture.
    let tracks = "-f lavfi -i anullsrc=d=3 -f lavfi -i color=s=32x32:d=3 -map 2 -map 1 -map 0 -filter:a:1 asetpts=PTS+2/TB -c:a ac3";
    make("pipe:two.ts", tracks);
    let both = run(&["pipe:two.ts"], b"").json();
    assert!((both["seconds"].as_f64().unwrap() - 11.4).abs() < 0.3, "{both}");
    assert_ne!(both["text"], "");
    assert_eq!(run(&["pipe:two.ts", "--track", "0"], b"").json()["text"], "");
    make("late.mkv", "-f lavfi -i color=s=32x32:d=3 -af asetpts=PTS+2/TB -c:a ac3");
    assert!((run(&["late.mkv"], b"").json()["seconds"].as_f64().unwrap() - 11.4).abs() < 0.3);

    make("mute.avi", "-f lavfi -i color=s=32x32:d=1 -map 1");
    run(&["mute.avi"], b"").refused(1, "no sound track");
    make("raw", "-ar 44100 -ac 2 -f s16le");
    run(&["raw"], b"").refused(1, "no raw samples");
    run(&["-"], &[1, 2, 3].repeat(999)).refused(1, "ffmpeg failed");
}
