//! `tacho observe`. The expected figures were worked out from the logs' counts and times, not by it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc::{Receiver, channel};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tempfile::TempDir;

use crate::support::*;

const HALOGEN: &str = "\
serve_api: mtp 31 tok in 0.74s = 41.89 t/s | 17 rounds, commit 1.82/round | prompt 64, prefill 0.88s | detok 21us/tok
serve_api: mtp 100 tok in 2.00s = 50.00 t/s | 40 rounds, commit 2.50/round | prompt 64 (59 cached), prefill 0.06s | detok 21us/tok
serve_api: serial 1 tok in 0.00s = n/a | prompt 3000 (1000 cached, 33.3%), prefill 4.00s (2000 new)
";

const DMON: &str = "\
#Time         gpu  rxpci  txpci
#HH:MM:SS     Idx   MB/s   MB/s
 09:00:00       0     12      3
 09:00:00       1      -      -
 09:00:01       0  15754    788
 09:00:02       0     40
 09:00:03       0     63      6
 09:00:04       0     63      1";

/// A folder that is all of `PATH`, so that a real `nvidia-smi` is never asked.
struct Machine(TempDir);

struct Follower {
    child: Child,
    reports: Receiver<Value>,
}

impl Machine {
    fn new() -> Machine {
        Machine(tempfile::tempdir().unwrap())
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        std::fs::write(&path, content).unwrap();
        path
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    fn program(&self, name: &str, script: &str) {
        let source = self.file("source", format!("#!/bin/sh\nPATH=/usr/bin:/bin\n{script}\n"));
        std::fs::set_permissions(&source, PermissionsExt::from_mode(0o755)).unwrap();
        // Written here, it could be held open by another test's fork, and then would not run.
        assert!(
            Command::new("cp")
                .arg(source)
                .arg(self.0.path().join(name))
                .status()
                .unwrap()
                .success()
        );
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = command();
        command.arg("observe").args(arguments).current_dir(&self.0).env("PATH", self.0.path());
        command
    }

    fn run(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Output {
        let input = std::fs::File::open(self.file("input", input)).unwrap();
        self.command(arguments).stdin(input).output().unwrap()
    }

    fn text(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> String {
        let output = self.run(arguments, input);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn report(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Value {
        serde_json::from_str(&self.text(&[arguments, &["--json"]].concat(), input)).unwrap()
    }

    fn follow(&self, arguments: &[&str]) -> Follower {
        let mut command = self.command(arguments);
        command.args(["--follow", "--json", "--interval", "20ms"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, reports)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output
                .lines()
                .try_for_each(|line| sender.send(serde_json::from_str(&line.unwrap()).unwrap()))
        });
        Follower { child, reports }
    }
}

impl Follower {
    #[track_caller]
    fn until(&self, pointer: &str, value: u64) -> Value {
        loop {
            let report = self.reports.recv_timeout(TIMEOUT).unwrap();
            if report.pointer(pointer) == Some(&value.into()) {
                return report;
            }
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub fn observed(log: impl AsRef<[u8]>) -> Value {
    Machine::new().report(&[], log)
}

pub fn recorded(build: &str) -> String {
    std::fs::read_to_string(repository(&format!("tests/recordings/llama.cpp-{build}/server.log")))
        .unwrap()
}

pub fn each_line(log: &str, change: impl Fn(&str) -> String) -> String {
    log.lines().map(|line| change(line) + "\n").collect()
}

fn in_journal(log: &str, process: u32) -> String {
    each_line(log, |line| {
        format!("Dec 25 09:00:00 srv llama-server[{process}]: {}", line.trim_end())
    })
}

fn as_records(log: &str) -> String {
    each_line(log, |line| json!({"_PID": "7", "MESSAGE": line}).to_string())
}

#[test]
fn the_log_of_llama_cpp_1_0_gives_its_figures() {
    let run = json!({
        "engine": "llama.cpp", "requests": 6, "cancelled_tasks": 1, "failed_tasks": 0,
        // 3 / 56.83, 3 / 56.63, 400 / 6822.8, 8 / 86.1, 8 / 85.72 and 40 / 219.96.
        "decode_tokens_per_second": {"samples": 6, "min": 52.789, "p50": 58.627, "max": 181.851},
        "tg_3s": {"samples": 1, "p50": 54.73},
        "prefill": {"tokens_per_second": {"samples": 1, "p50": 240.175}, "min_tokens": 1450, "max_tokens": 1450},
        "draft_acceptance": {"samples": 2, "min": 1.0},
        "tokens_per_draft_round": {"min": 13.0, "max": 42.5},
        // Four prompts of 37, one of 71 and one of 1,474, of which 36, 36, 36 and 24 were cached.
        "prefix_reuse": {"requests": 6, "requests_with_reuse": 4, "prompt_tokens": 1693, "cached_tokens": 132, "share": 0.078, "is_upper_bound": true},
        "slots": 4, "context_per_slot": 2048, "context": null, "kv_cache_mib": null, "vram": null,
    });
    let report = observed(recorded("1.0"));
    assert_has(
        &report,
        json!({"runs": [run], "restarts": 0, "no_timings": null, "lines": {"damaged": 0}}),
    );
    assert_has(&report, json!({"nvidia_smi_vram": null, "pcie": null}));
    let manual = std::fs::read_to_string(repository("docs/observe.md")).unwrap();
    assert!(manual.contains(&Machine::new().text(&[], recorded("1.0"))));
}

#[test]
fn the_log_of_build_9222_gives_its_figures() {
    let run = json!({
        // Task 37 was too long for the context, and was cancelled only after it had failed.
        "requests": 23, "cancelled_tasks": 0, "failed_tasks": 1,
        "decode_tokens_per_second": {"samples": 25, "min": 35.817, "p5": 39.552, "p50": 67.791, "p95": 141.243, "max": 155.763},
        "prefill": {"tokens_per_second": {"samples": 1, "p50": 129.091}, "max_tokens": 37},
        "prefix_reuse": {"requests": 23, "requests_with_reuse": 21, "prompt_tokens": 771, "cached_tokens": 690, "is_upper_bound": false},
        "tg_3s": null, "draft_acceptance": null, "slots": 4, "context_per_slot": 2048, "vram": null,
    });
    assert_has(&observed(recorded("b9222")), json!({"runs": [run], "lines": {"damaged": 0}}));
}

#[test]
fn a_child_task_does_not_repeat_its_parents_prefill() {
    let of_the_pair = |line: &&str| line.contains("task 20 ") || line.contains("task 21 ");
    let log = recorded("1.0").lines().filter(of_the_pair).collect::<Vec<_>>().join("\n");
    let run = json!({
        "requests": 1, "prefill": {"tokens_per_second": {"samples": 1}},
        "decode_tokens_per_second": {"samples": 2}, "prefix_reuse": {"prompt_tokens": 37},
    });
    assert_has(&observed(log), json!({"runs": [run]}));
}

#[test]
fn a_logged_prompt_length_outranks_a_slot_that_holds_the_rest_of_a_draft() {
    let log = "\
slot update_slots: id  0 | task 7 | new prompt, n_ctx_slot = 2048, n_keep = 0, task.n_tokens = 88
slot print_timing: id  0 | task 7 |
prompt eval time =      58.59 ms /     1 tokens (   58.59 ms per token,    17.07 tokens per second)
       eval time =     849.46 ms /     3 tokens (  283.15 ms per token,     3.53 tokens per second)
draft acceptance rate = 0.62500 (   10 accepted /    16 generated)
slot      release: id  0 | task 7 | stop processing: n_tokens = 99, truncated = 0
";
    let reuse = json!({"prompt_tokens": 88, "cached_tokens": 87, "is_upper_bound": false});
    let run = json!({"prefix_reuse": reuse, "draft_acceptance": {"p50": 0.625}});
    assert_has(&observed(log), json!({"runs": [run]}));
}

#[test]
fn halogen_gives_its_figures() {
    let run = json!({
        "engine": "halogen-flash-server", "requests": 3, "cancelled_tasks": null, "slots": null,
        "decode_tokens_per_second": {"samples": 2, "min": 41.892, "max": 50.0},
        "prefill": {"tokens_per_second": {"samples": 1, "p50": 500.0}, "max_tokens": 2000},
        "draft_acceptance": null, "tokens_per_draft_round": {"min": 1.82, "max": 2.5},
        "prefix_reuse": {"requests_with_reuse": 2, "prompt_tokens": 3128, "cached_tokens": 1059},
    });
    assert_has(&observed(HALOGEN), json!({"runs": [run]}));
}

#[test]
fn wrappings_and_encodings_change_nothing() {
    for log in [recorded("1.0"), recorded("b9222"), HALOGEN.into()] {
        let coloured = each_line(&log, |line| {
            format!("\x1b[34m{}\x1b[0m", line.replace(" I ", "\x1b[0m \x1b[1;32mI "))
        });
        let marked = format!("\u{feff}{}", as_records(&log).replace('\n', "\r\n"));
        let forms: [Vec<u8>; 11] = [
            log.replace(' ', "\u{a0}").into(),
            log.replace('\n', "\r\n").into(),
            in_journal(&log, 7).into(),
            as_records(&log).into(),
            each_line(&coloured, |line| json!({"MESSAGE": line.as_bytes()}).to_string()).into(),
            each_line(&log, |line| json!({"log": format!("{line}\n")}).to_string()).into(),
            each_line(&log, |line| format!("llama-1  | 2026-12-25T09:00:00.5Z {line}")).into(),
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            marked.into(),
            coloured.into(),
        ];
        let plain = observed(&log);
        for (index, form) in forms.into_iter().enumerate() {
            assert_eq!(observed(form), plain, "form {index}");
        }
    }
}

#[test]
fn restarts_are_kept_apart() {
    let (new, old) = (recorded("1.0"), recorded("b9222"));
    let two =
        json!({"restarts": 1, "runs": [{"run": 1, "requests": 6}, {"run": 2, "requests": 23}]});
    assert_has(&observed(new.clone() + &old), two.clone());
    // With its opening lost, only the clock tells.
    assert_has(&observed(new.clone() + &old[old.find("0.05.008.502").unwrap()..]), two);
    let (first, second) = (in_journal(HALOGEN, 7), in_journal(HALOGEN, 8));
    assert_has(&observed(first.clone() + &second), json!({"restarts": 1}));
    let side_by_side = json!({"restarts": 0, "runs": [{"requests": 6}, {"requests": 3}]});
    assert_has(&observed(format!("{first}{second}{first}")), side_by_side);

    let crashes = observed(new + &"srv    load_model: loading model 'a.gguf'\n".repeat(100));
    assert_has(&crashes, json!({"restarts": 100, "runs_left_out": 69}));
    assert_eq!(crashes["runs"][0]["requests"], 6);
}

#[test]
fn memory_is_as_logged_and_otherwise_from_nvidia_smi() {
    let log = "\
srv    load_model: loading model 'a.gguf'
common_init_result: fitting params to device memory ...
load_tensors:        CUDA0 model buffer size =     0.00 MiB
llama_context: n_ctx         = 131072
llama_kv_cache: size = 9000.00 MiB (131072 cells,  30 layers,  2/2 seqs), K (f16): 4500.00 MiB
common_fit_params: fitting params to free memory took 0.12 seconds
load_tensors:   CPU_Mapped model buffer size =   136.40 MiB
load_tensors:        CUDA0 model buffer size =  4403.49 MiB
llama_context: n_ctx         = 4096
llama_kv_cache:      CUDA0 KV buffer size =    90,50 MiB
llama_kv_cache: size =   90,50 MiB (  2048 cells,  30 layers,  2/2 seqs), K (f16):   45,25 MiB
sched_reserve:      CUDA0 compute buffer size =    99.38 MiB
sched_reserve:  CUDA_Host compute buffer size =     8.01 MiB
sched_reserve:      CUDA0 compute buffer size =   120.00 MiB
";
    let machine = Machine::new();
    machine.program("nvidia-smi", "echo '0, 5120, 24564, 4, 16'; echo '1, [N/A], [N/A], 3, 4'");
    let buffer = |holds, mib| json!({"device": "CUDA0", "holds": holds, "mib": mib});
    let vram = [buffer("model", 4403.49), buffer("kv_cache", 90.5), buffer("compute", 120.0)];
    let run = json!({"context": 4096, "kv_cache_mib": [90.5], "vram": vram, "slots": null});
    assert_has(&machine.report(&[], log), json!({"runs": [run], "nvidia_smi_vram": null}));
    let now = json!([{"gpu": 0, "used_mib": 5120, "total_mib": 24564}]);
    assert_eq!(machine.report(&[], HALOGEN)["nvidia_smi_vram"], now);
}

#[test]
fn damaged_lines_are_counted_and_no_text_comes_back() {
    let timing = "slot print_timing: id  0 | task 900 |        eval time =  10.00 ms /  99 tokens (0.10 ms per token, 9900.00 tokens per second)";
    let damaged = [
        timing[..70].into(),
        format!("{}{timing}", &timing[..60]),
        timing.replace(" 99 ", " 99999999999999999999999 "),
        timing[38..].into(),
        HALOGEN[..60].into(),
        "{\"MESSAGE\": \"marker".into(),
        "marker".repeat(1 << 18),
    ];
    let unknown = [
        format!("request: {{\"prompt\": \"marker {timing}\"}}"),
        "load_tensors: CUDAmarker model buffer size = 1.00 MiB".into(),
        "é\x1b[é marker".into(),
    ];
    let clean = observed(recorded("1.0"));
    let log = format!("{}{}\n{}\n", recorded("1.0"), damaged.join("\n"), unknown.join("\n"));
    let log = [log.as_bytes(), b"\xc3\x28 marker \x80"].concat();
    let report = observed(&log);
    assert_eq!(report["runs"], clean["runs"]);
    let unknown = clean["lines"]["unknown"].as_u64().unwrap() + 4;
    assert_has(&report["lines"], json!({"damaged": 7, "unknown": unknown}));
    assert!(!(report.to_string() + &Machine::new().text(&[], &log)).contains("marker"));
}

#[test]
fn a_line_cut_anywhere_gives_no_false_figure() {
    let log = recorded("1.0") + HALOGEN;
    let timings = log.lines().filter(|line| line.contains("task 82") || line.contains("serve_api"));
    let cuts = timings.flat_map(|line| (0..line.len()).map(|length| &line[..length]));
    let report = observed(cuts.collect::<Vec<_>>().join("\n"));
    let llama = json!({"requests": 0, "decode_tokens_per_second": null, "prefill": null});
    let halogen = json!({"decode_tokens_per_second": {"min": 41.892, "max": 50.0}});
    assert_has(&report["runs"], json!([llama, halogen]));
}

#[test]
fn a_log_with_no_timings_names_the_likely_cause() {
    let log = recorded("1.0");
    let first = |lines| log.lines().take(lines).collect::<Vec<_>>().join("\n").into_bytes();
    for (log, cause) in [
        (Vec::new(), "2>&1"),
        (first(3), "-lv 3"),
        (first(8), "no request yet"),
        (first(10), "none finished"),
        (b"\x1f\x8b\x08\x00".into(), "compressed"),
        (b"[GIN] 2026/12/25 - 09:00:00 | 200 |".into(), "Ollama"),
        (DMON.into(), "--dmon"),
        (b"Hello".into(), "No line is known"),
    ] {
        assert!(observed(&log)["no_timings"].as_str().unwrap().contains(cause), "{cause}");
        assert!(Machine::new().text(&[], &log).contains("No timings. "));
    }
    assert_has(&observed(""), json!({"runs": [], "restarts": null}));
}

#[test]
fn pcie_traffic_is_a_share_only_of_a_link_that_is_known() {
    let machine = Machine::new();
    machine.file("dmon", DMON);
    let rx = json!({"samples": 3, "idle_mb_per_second": 12.0, "peak_mb_per_second": 15754.0, "peak_share": null});
    let gpus = json!([{"gpu": 0, "link": null, "rx": rx}, {"gpu": 1, "rx": null, "tx": null}]);
    assert_has(
        &machine.report(&["--dmon", "-"], DMON)["pcie"],
        json!({"gpus": gpus, "lines_skipped": 2}),
    );

    let flagged = machine.report(&["--dmon", "dmon", "--pcie-link", "4x16"], HALOGEN);
    let shares =
        json!({"rx": {"peak_share": 0.5, "idle_share": 0.0004}, "tx": {"peak_share": 0.025}});
    assert_has(&flagged["pcie"]["gpus"][0], shares);

    machine.program("nvidia-smi", "case $1 in dmon) cat dmon;; *) echo '0, 1, 2, 3, 16';; esac");
    let live = json!({"link": {"mb_per_second": 15754.0, "source": "nvidia-smi"}, "rx": {"peak_share": 1.0}});
    assert_has(&machine.report(&["--pcie"], HALOGEN)["pcie"]["gpus"][0], live);
    assert!(
        machine
            .text(&["--pcie"], HALOGEN)
            .contains("peak 15754 MB/s (100.0%), idle 12 MB/s (0.1%)")
    );
}

#[test]
fn a_unit_is_read_through_journalctl_which_ends_with_the_command() {
    let machine = Machine::new();
    machine.file("journal", as_records(&recorded("b9222")));
    machine.program(
        "journalctl",
        "echo \"$*\" > asked; echo $$ > pid; cat journal; case $* in *--follow*) exec sleep 60;; esac",
    );
    assert_eq!(
        machine.report(&["--unit", "llama", "--since", "-1h"], ""),
        observed(recorded("b9222"))
    );
    assert_eq!(machine.read("asked"), "--unit=llama --output=json --all --no-pager --since=-1h\n");

    let mut follower = machine.follow(&["--unit", "llama", "--user"]);
    follower.until("/runs/0/requests", 23);
    assert!(machine.read("asked").starts_with("--user-unit=llama "));
    kill_process(Pid::from_child(&follower.child), Signal::INT).unwrap();
    follower.until("/runs/0/requests", 23);
    assert!(follower.child.wait().unwrap().success());
    let journalctl = Pid::from_raw(machine.read("pid").trim().parse().unwrap()).unwrap();
    eventually(|| test_kill_process(journalctl).err());
}

#[test]
fn following_survives_half_lines_truncation_and_rotation() {
    let machine = Machine::new();
    let path = machine.file("log", &HALOGEN[..HALOGEN.len() - 30]);
    let follower = machine.follow(&["log"]);
    follower.until("/runs/0/requests", 2);
    let mut writer = std::fs::File::options().append(true).open(&path).unwrap();
    writer.write_all(&HALOGEN.as_bytes()[HALOGEN.len() - 30..]).unwrap();
    follower.until("/runs/0/requests", 3);

    machine.file("log", recorded("1.0"));
    follower.until("/runs/1/requests", 6);
    std::fs::rename(&path, path.with_extension("1")).unwrap();
    writer.write_all(HALOGEN.as_bytes()).unwrap();
    machine.file("log", recorded("b9222"));
    let runs = [3, 6, 3, 23].map(|requests| json!({"requests": requests}));
    assert_has(
        &follower.until("/runs/3/requests", 23),
        json!({"runs": runs, "lines": {"damaged": 0}}),
    );
}

#[test]
fn following_a_pipe_ends_with_it() {
    let machine = Machine::new();
    machine.file("dmon", DMON);
    machine.program("nvidia-smi", "[ $1 = dmon ] && cat dmon && exec sleep 60");
    let mut follower = machine.follow(&["--pcie"]);
    follower.until("/pcie/gpus/0/rx/samples", 3);
    follower.child.stdin.take().unwrap().write_all(HALOGEN.as_bytes()).unwrap();
    follower.until("/runs/0/requests", 3);
    assert!(eventually(|| follower.child.try_wait().unwrap()).success());
}

#[test]
fn a_source_that_cannot_be_read_is_an_error() {
    let machine = Machine::new();
    machine.program("nvidia-smi", "exit 9");
    for (arguments, message) in [
        (&["absent.log"][..], "cannot read absent.log"),
        (&["."], "cannot read ."),
        (&["--unit", "llama"], "cannot run journalctl"),
        (&["--pcie"], "nvidia-smi failed"),
        (&["-", "--dmon", "-"], "both be standard input"),
        (&["--pcie", "--pcie-link", "9x16"], "such as 4x16"),
        (&["--user"], "--unit"),
    ] {
        let output = machine.run(arguments, "");
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(message), "{arguments:?}: {error}");
    }
}
