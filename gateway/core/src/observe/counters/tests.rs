use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::*;
use crate::meter::time::Timestamp;

const LLAMA_1_0: &str = include_str!("../../../../../tests/recordings/llama.cpp-1.0/metrics.txt");
const LLAMA_9222: &str =
    include_str!("../../../../../tests/recordings/llama.cpp-b9222/metrics.txt");

/// Those figures that are known.
fn read(text: &str) -> Value {
    let mut figures = json!(Figures::read(text, None).unwrap());
    figures.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    figures
}

#[test]
fn llama_cpp_s_recordings_give_only_what_each_build_has() {
    assert_eq!(read(LLAMA_9222), json!({"running": 0, "waiting": 0, "output_tokens": 134}));
    let figures = read(&LLAMA_1_0.replace('\n', "\r\n"));
    assert_eq!(
        (&figures["input_tokens"], &figures["prefix_hit_rate"]),
        (&json!(1697), &json!(0.0778))
    );
    let positions = figures["draft"]["positions"].as_array().unwrap();
    assert_eq!(positions[..5], [1.0, 1.0, 1.0, 1.0, 0.9091]);
    assert_eq!((positions.len(), &figures["draft"]["accepted"]), (45, &json!(368)));
}

#[test]
fn vllm_is_read_under_old_and_new_names_and_summed_over_its_engines() {
    let new = r#"
        # TYPE vllm:num_requests_running gauge
        vllm:num_requests_running{engine="0",model_name="a} 9\",le=\"b"} 2.0
        vllm:num_requests_running{engine="1",model_name="a"} 3.0 1700000000
        vllm:kv_cache_usage_perc{engine="0"} 0.25
        vllm:kv_cache_usage_perc{engine="1"} 0.75
        vllm:cache_config_info{block_size="16",num_gpu_blocks="1000"} 1.0
        vllm:prefix_cache_queries_total 2e3
        vllm:prefix_cache_hits_total 500
        vllm:num_preemptions_total NaN
        vllm:inter_token_latency_seconds_bucket{engine="0",le="0.01"} 10
        vllm:inter_token_latency_seconds_bucket{engine="0",le="0.05"} 40
        vllm:inter_token_latency_seconds_bucket{engine="0",le="+Inf"} 40
        vllm:inter_token_latency_seconds_bucket{le="+Inf",engine="1"} 60
        vllm:inter_token_latency_seconds_bucket{le="0.05",engine="1"} 58
        vllm:inter_token_latency_seconds_bucket{le="0.01",engine="1"} 8
        vllm:inter_token_latency_seconds_sum 3.1
        vllm:inter_token_latency_seconds_count 100
        vllm:spec_decode_num_drafts_total 10
        vllm:spec_decode_num_draft_tokens_total 20
        vllm:spec_decode_num_accepted_tokens_total 10
        vllm:spec_decode_num_accepted_tokens_per_pos_total{position="1"} 2
        vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 8"#;
    let old = (new.replace("kv_cache_usage", "gpu_cache_usage"))
        .replace(":prefix_cache", ":gpu_prefix_cache")
        .replace("inter_token_latency", "time_per_output_token");
    let expected = json!({
        "running": 5, "kv_usage": 0.5, "kv_tokens": 16_000, "prefix_hit_rate": 0.25,
        "itl_ms": {"samples": 100, "mean": 31.0, "p50": 26.0, "p95": 48.5, "p99": null},
        "draft": {"tokens": 20, "accepted": 10, "acceptance": 0.5, "positions": [0.8, 0.25], "counts_ended_as_rejected": true},
    });
    assert_eq!([read(new), read(&old)], [expected.clone(), expected]);
    assert_eq!(Figures::read(new, Some("1")).unwrap().running, Some(3));
}

#[test]
fn sglang_and_native_names_are_read() {
    let sglang = "sglang:num_running_reqs 4\nsglang:num_queue_reqs 1\nsglang:token_usage 0.28\n\
        sglang:prompt_tokens_total 800\nsglang:cached_tokens_total{cache_source=\"device\"} 600\n\
        sglang:cache_hit_rate 0.1\nsglang:spec_accept_rate 0.0\nsglang:max_total_num_tokens 9000";
    let expected = json!({"running": 4, "waiting": 1, "kv_usage": 0.28, "kv_tokens": 9000, "input_tokens": 800, "prefix_hit_rate": 0.75});
    assert_eq!(read(sglang), expected);

    let native = "own:kv_cache_max_bytes 4096\nown:draft_tokens_total 14\nown:draft_accepted_total 7\n\
        own:draft_position_reached_total{position=\"0\"} 10\nown:draft_position_accepted_total{position=\"0\"} 5\n\
        own:draft_position_reached_total{position=\"1\"} 4\nown:draft_position_accepted_total{position=\"1\"} 2";
    let draft = json!({"tokens": 14, "accepted": 7, "acceptance": 0.5, "positions": [0.5, 0.5], "counts_ended_as_rejected": false});
    assert_eq!(read(native), json!({"kv_bytes": 4096, "draft": draft}));
}

#[test]
fn ranks_of_one_replica_and_a_total_of_priorities_count_once() {
    let ranks = r#"
        sglang:num_running_reqs{dp_rank="0",pp_rank="0",tp_rank="0"} 3
        sglang:num_running_reqs{dp_rank="0",pp_rank="0",tp_rank="1"} 3
        sglang:num_running_reqs{dp_rank="0",pp_rank="1",tp_rank="0"} 2
        sglang:num_running_reqs{dp_rank="1",pp_rank="0",tp_rank="2"} 4
        sglang:num_queue_reqs{priority="",tp_rank="0"} 5
        sglang:num_queue_reqs{priority="1",tp_rank="0"} 2
        sglang:num_queue_reqs{priority="9",tp_rank="0"} 3"#;
    assert_eq!(read(ranks), json!({"running": 7, "waiting": 5}));
}

#[test]
fn an_exporter_s_spelling_of_a_name_is_read() {
    for name in
        ["sglang_num_running_reqs", "vllm_num_requests_running", "ray_vllm_num_requests_running"]
    {
        assert_eq!(read(&format!("{name}{{worker=\"a\"}} 3")), json!({"running": 3}), "{name}");
    }
    assert!(Figures::read("other_num_running_reqs 3", None).is_none());
}

#[test]
fn a_hybrid_model_s_capacity_is_the_one_that_vllm_states() {
    let info = r#"vllm:cache_config_info{block_size="4",kv_cache_size_tokens="70000",num_gpu_blocks="900"} 1"#;
    assert_eq!(read(info), json!({"kv_tokens": 70_000}));
}

#[test]
fn damaged_text_gives_finite_figures_or_none() {
    assert_eq!(Figures::read("<html>{\"data\": 1}\ngo_goroutines 4", None), None);
    let mut random = fastrand::Rng::with_seed(8);
    let pieces = ["{", "}", "\"", "\\", ",", "=", " 1e308\n", " -1", "é", "\n", "+Inf"];
    for _ in 0..200 {
        let mut text = LLAMA_1_0.to_owned();
        for _ in 0..60 {
            let at = text.floor_char_boundary(random.usize(..text.len()));
            text.insert_str(at, pieces[random.usize(..pieces.len())]);
        }
        let shown = format!("{:?}", Figures::read(&text, None));
        assert!(!shown.contains("inf") && !shown.contains("NaN"), "{shown}");
    }
}

#[test]
fn a_restart_keeps_the_total_and_gives_no_rate() {
    let (mut trend, start) = (Trend::default(), Instant::now());
    for (second, count) in [1_000, 1_050, 20, 30].into_iter().enumerate() {
        let figures = Figures { output_tokens: Some(count), ..Figures::default() };
        trend.add(figures, 7, Timestamp::default(), start + Duration::from_secs(second as u64));
    }
    let rates =
        trend.history.iter().map(|point| point.output_tokens_per_second).collect::<Vec<_>>();
    assert_eq!(rates, [None, Some(50.0), None, Some(10.0)]);
    assert_eq!((trend.restarts, trend.generated()), (1, 60));

    trend.compare(60, Timestamp::default(), 7 + 40);
    trend.compare(60, Timestamp::default(), 7 + 95);
    assert_eq!(trend.comparison.unwrap().unmetered_output_tokens, 20);
}

#[test]
fn tokens_that_the_engine_never_counts_hide_none_from_others() {
    let mut trend = Trend::default();
    let mut quiet_reading = |count: Option<u64>, metered: u64| {
        let at = Timestamp::default();
        trend.add(
            Figures { output_tokens: count, ..Figures::default() },
            metered,
            at,
            Instant::now(),
        );
        trend.compare(trend.generated(), at, metered);
        trend.note_quiet(metered);
        trend.comparison.unwrap().unmetered_output_tokens
    };
    let late_count = [(Some(500), 0), (Some(500), 5), (Some(505), 5)];
    let hang_up = [(Some(505), 25), (Some(505), 25), (Some(512), 25)];
    let gap = [(None, 25), (Some(512), 25), (Some(513), 25)];
    let unmetered = [late_count, hang_up, gap]
        .map(|reading| reading.map(|(count, metered)| quiet_reading(count, metered)));
    assert_eq!(unmetered, [[0, 0, 0], [0, 0, 7], [7, 7, 8]]);
}

#[test]
fn a_router_s_change_of_models_is_neither_a_restart_nor_traffic() {
    let mut trend = Trend::default();
    for (tokens, has_other_models) in [(500_010, false), (10, true), (15, false), (500_015, true)] {
        trend.has_other_models = has_other_models;
        let figures = Figures { output_tokens: Some(tokens), ..Figures::default() };
        trend.add(figures, 0, Timestamp::from(std::time::UNIX_EPOCH), Instant::now());
    }
    assert_eq!((trend.restarts, trend.generated()), (0, 5));
}
