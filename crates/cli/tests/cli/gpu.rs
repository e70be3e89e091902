//! Choosing a device. The tests that are ignored need an adapter, such as lavapipe.

use crate::*;

fn on(args: &[&str], has_driver: bool) -> Ran {
    let mut command = tokenmill(args);
    command.args(["-m", &tiny("llama")]);
    if !has_driver {
        command.env("VK_ICD_FILENAMES", "none.json");
    }
    feed(command, "")
}

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_a_gpu_is_refused_and_auto_takes_the_cpu() {
    for option in [["--device", "gpu"], ["--gpu-layers", "1"]] {
        on(&[&["run", "mill"][..], &option].concat(), false).refused(1, "install your card's driver");
    }
    let report = on(&["inspect", "--json"], false).json();
    assert_eq!((&report["device"], &report["adapters"]), (&"cpu".into(), &Value::Array(Vec::new())));
    assert!(
        ["this machine has no GPU", "the model is too small to gain from a GPU"]
            .map(Value::from)
            .contains(&report["device_reason"])
    );
}

#[test]
#[ignore = "needs a GPU adapter"]
fn the_choice_is_reported_and_a_wrong_one_is_refused() {
    let report = on(&["inspect", "--json"], true).json();
    let name = report["adapters"][0]["name"].as_str().unwrap();
    assert_eq!(report["device"], "cpu");
    let ran = on(&["run", "mill", "--max-tokens", "3", "--gpu-layers", "1", "--profile", "--json"], true);
    assert_eq!(ran.json()["device"], "gpu");
    assert!(ran.stderr.contains(&format!("1 of 2 layers on {name}")) && ran.stderr.contains("to the GPU and back"));

    let bench = on(&["bench", "--device", "gpu", "--prompt-tokens", "0", "--new-tokens", "2", "--json"], true).json();
    // Seven for each layer, the embedding, two to pick the wanted rows, the last norm and the logits.
    assert_eq!(bench["gpu_decode_step"]["dispatches"], 2 * 7 + 5);
    for (option, value, cause) in
        [("--gpu-adapter", "99", "there is no GPU 99"), ("--gpu-kernels", "cuda", "give plain")]
    {
        let ran = on(&["run", "mill", option, value], true);
        assert!(ran.code != Some(0) && ran.stdout.is_empty() && ran.stderr.contains(cause), "{}", ran.stderr);
    }
}
