//! `tacho observe` on logs that hold several processes, or have their lines in another order.

use crate::observe::{each_line, observed, recorded};
use crate::support::*;

/// 100 tokens of a prompt of 130 are computed, and then `rate` tokens are generated in a second.
fn request_lines(task: u32, rate: u32) -> [String; 5] {
    let slot = |name: &str| format!("slot {name:>12}: id  0 | task {task} | ");
    let rates = "(   1.00 ms per token,  1000.00 tokens per second)";
    [
        slot("launch_slot_") + "processing task",
        slot("print_timing"),
        format!("prompt eval time =     500.00 ms /   100 tokens {rates}"),
        format!("       eval time =    1000.00 ms / {rate:5} tokens {rates}"),
        slot("release") + &format!("stop processing: n_past = {}, truncated = 0", 129 + rate),
    ]
}

#[test]
fn a_container_s_prefix_changes_nothing() {
    let log = recorded("b9222");
    for prefix in
        ["llm-1  | ", "[pod/llm-7d9f/server] ", "2026-12-25T09:00:00.123456789Z stderr F "]
    {
        let prefixed = each_line(&log, |line| format!("{prefix}{line}"));
        assert_eq!(observed(prefixed)["runs"], observed(&log)["runs"], "{prefix}");
    }
}

#[test]
fn interleaved_models_and_containers_are_runs_of_their_own() {
    let pairs = [
        ["[41001] ", "[41002] "],
        ["llm  | [41001] ", "llm  | [41002] "],
        ["small-1  | ", "large-1  | "],
        ["[pod/a/server] ", "[pod/b/server] "],
    ];
    for [slow, fast] in pairs {
        let lines = (0..3)
            .flat_map(|task| request_lines(task, 20).into_iter().zip(request_lines(task, 80)));
        let log = lines.map(|(a, b)| format!("{slow}{a}\n{fast}{b}\n")).collect::<String>();
        let run = |rate: f64| json!({"requests": 3, "decode_tokens_per_second": {"p50": rate}});
        assert_has(&observed(log), json!({"restarts": 0, "runs": [run(20.0), run(80.0)]}));
    }
}

#[test]
fn a_slot_may_be_released_before_its_timings_or_after() {
    let reuse = json!({"requests": 2, "prompt_tokens": 260, "cached_tokens": 60});
    for order in [[0, 1, 2, 3, 4], [0, 4, 1, 2, 3]] {
        let lines =
            (0..2).flat_map(|task| order.map(|line| request_lines(task, 20)[line].clone() + "\n"));
        let report = observed(lines.collect::<String>());
        assert_has(&report, json!({"runs": [{"requests": 2, "prefix_reuse": reuse}]}));
    }
}

#[test]
fn an_encoder_s_buffer_stands_beside_the_model_s() {
    let log = "\
srv    load_model: loading model 'a.gguf'
sched_reserve:      CUDA0 compute buffer size =   480.00 MiB
alloc_compute_meta:      CUDA0 compute buffer size =    90.00 MiB
";
    let vram =
        json!([{"holds": "compute", "mib": 480.0}, {"holds": "encoder_compute", "mib": 90.0}]);
    assert_has(&observed(log), json!({"runs": [{"vram": vram}]}));
}

#[test]
fn one_container_s_log_after_another_s_is_no_restart() {
    let log = recorded("b9222");
    let behind = |prefix: &str| each_line(&log, |line| format!("{prefix}{line}"));
    for [first, second] in
        [["[pod/a/s] ", "[pod/b/s] "], ["s.1.x@n1 | ", "s.2.y@n2 | "], ["[41001] ", "[41002] "]]
    {
        assert_has(
            &observed(behind(first) + &behind(second)),
            json!({"restarts": 0, "runs": [{}, {}]}),
        );
        assert_has(&observed(behind(first) + &behind(first)), json!({"restarts": 1}));
    }
}
