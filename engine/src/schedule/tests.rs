use std::num::{NonZeroU16, NonZeroU32};
use std::time::Duration;

use tokio::sync::mpsc;

use super::*;
use crate::load::{Loaded, load};
use crate::model::Forward;
use crate::place::Placed;
use crate::testing::{metric, sequence_group, settings};
use crate::{Metrics, Quant};

/// A scheduler and a real model, stepped by hand.
struct Rig {
    scheduler: Scheduler,
    model: Box<dyn Forward>,
    metrics: Metrics,
    now: Instant,
    shares_cache: bool,
}

#[derive(Clone)]
struct Job {
    prompt: Vec<u32>,
    max_tokens: usize,
    seed: u64,
    tenant: &'static str,
}

/// Each token with its log-probability, and how much of the prompt was cached.
type Output = (Vec<(u32, f32)>, usize);

impl Rig {
    fn new(kv_tokens: u32, step_tokens: u16, cache_seconds: u64, draft_tokens: u8) -> Rig {
        let settings = Settings {
            quant: Some(Quant::Q8_0),
            kv_tokens: NonZeroU32::new(kv_tokens),
            step_tokens: NonZeroU16::new(step_tokens),
            max_sequences: NonZeroU16::new(8).unwrap(),
            cache_expiry: Duration::from_secs(cache_seconds),
            draft_tokens,
            ..settings("llama3")
        };
        let (Loaded { placed: Placed { model, capacity, summary }, vocabulary, .. }, metrics) =
            (load(&settings).unwrap(), Metrics::default());
        let meters = metrics.add_engine(&summary, draft_tokens).1.into();
        Rig {
            scheduler: Scheduler::new(&settings, capacity, vocabulary.into(), meters),
            model,
            metrics,
            now: Instant::now(),
            shares_cache: false,
        }
    }

    fn add(&mut self, job: &Job, unread: usize) -> (mpsc::Receiver<Event>, Arc<SequenceGroup>) {
        // Among a few tokens the output repeats itself, so drafts are made, and some are right.
        let bias = (65..68).map(|token| (token, 30.0)).collect();
        let sampling =
            Sampling { temperature: 1.5, frequency_penalty: 0.01, bias, ..Sampling::default() };
        let cache_scope = if self.shares_cache { "" } else { job.tenant };
        let (group, receiver) = sequence_group(job.tenant, cache_scope, sampling, unread);
        self.scheduler.add(vec![Sequence::new(
            (group.clone(), 0),
            job.prompt.clone(),
            job.max_tokens,
            job.seed,
            None,
            Box::new(()),
        )]);
        (receiver, group)
    }

    fn step(&mut self) -> bool {
        self.scheduler.step(&mut *self.model, self.now).is_ok()
    }

    fn add_copies(&mut self, job: &Job, count: usize) -> Vec<mpsc::Receiver<Event>> {
        (0..count).map(|_| self.add(job, 1_000).0).collect()
    }

    /// Adds the job, and tells how many steps it takes to end.
    fn steps_to_finish(&mut self, job: &Job) -> usize {
        let (events, _) = self.add(job, 1_000);
        (1..5_000).find(|_| self.step() && events.len() == job.max_tokens).expect("it never ended")
    }

    fn run(&mut self, jobs: &[Job]) -> Vec<Output> {
        let receivers = jobs.iter().map(|job| self.add(job, 1_000).0).collect::<Vec<_>>();
        assert!((0..20_000).any(|_| !self.step()), "it never ended");
        assert_eq!((self.scheduler.pages.in_use(), self.scheduler.waiting.len()), (0, 0));
        let output = |(mut receiver, job): (mpsc::Receiver<Event>, &Job)| {
            let events = std::iter::from_fn(|| receiver.try_recv().ok()).collect::<Vec<_>>();
            assert_eq!(
                (events.len(), events.last().unwrap().finish),
                (job.max_tokens, Some(FinishReason::Length))
            );
            (
                events
                    .iter()
                    .map(|event| (event.token, event.logprobs.as_ref().unwrap().0))
                    .collect(),
                events[0].stats.cached,
            )
        };
        receivers.into_iter().zip(jobs).map(output).collect()
    }

    fn metric(&self, name: &str, label: &str) -> f64 {
        metric(&self.metrics.render(), name, label)
    }
}

fn job(prompt: std::ops::Range<u32>, max_tokens: usize) -> Job {
    Job { prompt: prompt.collect(), max_tokens, seed: 1, tenant: "a" }
}

fn job_of(tenant: &'static str, prompt_tokens: usize, max_tokens: usize) -> Job {
    Job { prompt: (0..390).cycle().take(prompt_tokens).collect(), max_tokens, seed: 1, tenant }
}

fn tokens(outputs: Vec<Output>) -> Vec<Vec<(u32, f32)>> {
    outputs.into_iter().map(|output| output.0).collect()
}

#[test]
fn output_is_the_same_alone_or_batched_cached_or_cold_preempted_or_not_and_with_drafts() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut new_job = |seed| {
        let own = (0..random.usize(1..40)).map(|_| random.u32(..390)).collect::<Vec<_>>();
        Job {
            prompt: (0..random.u32(0..280)).chain(own).collect(),
            max_tokens: random.usize(1..70),
            seed,
            tenant: "a",
        }
    };
    let jobs = (0..24).map(&mut new_job).collect::<Vec<_>>();
    let mut plain = Rig::new(1_024, 512, 0, 0);
    let alone = tokens(jobs.iter().flat_map(|job| plain.run(std::slice::from_ref(job))).collect());

    assert_eq!(tokens(Rig::new(8_192, 37, 0, 0).run(&jobs)), alone, "batched, in chunks");

    let mut cached = Rig::new(8_192, 256, 60, 0);
    assert_eq!(tokens(cached.run(&jobs)), alone, "sharing prefixes as they are computed");
    let again = cached.run(&jobs);
    assert!(
        again.iter().zip(&jobs).all(|(output, job)| output.1 == (job.prompt.len() - 1) / 16 * 16)
    );
    assert_eq!(tokens(again), alone, "cached");

    let mut drafting = Rig::new(1_024, 256, 0, 4);
    assert_eq!(
        tokens(jobs.chunks(2).flat_map(|pair| drafting.run(pair)).collect()),
        alone,
        "with drafts"
    );
    let [drafted, right] = ["tokens", "accepted"]
        .map(|kind| drafting.metric(&format!("tacho_engine_draft_{kind}_total"), ""));
    assert!(right > 30.0 && drafted > right + 30.0, "{right} of {drafted}");

    // The burst is twelve times what the pages hold.
    for cache_seconds in [0, 60] {
        let mut tight = Rig::new(400, 64, cache_seconds, 4);
        assert_eq!(tokens(tight.run(&jobs)), alone, "preempted");
        assert!(tight.metric("vllm:num_preemptions_total", "") > 0.0);
        assert_eq!(tight.metric("vllm:kv_cache_usage_perc", ""), 0.0);
    }

    // With twelve tenants there are more than there are slots.
    let names = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
    for (tenants, kv_tokens, step_tokens, cache_seconds) in
        [(3, 400, 64, 0), (3, 400, 64, 60), (2, 512, 37, 60), (12, 8_192, 8, 60), (12, 640, 64, 0)]
    {
        let owned = jobs.iter().zip(names[..tenants].iter().cycle());
        let jobs = owned.map(|(job, tenant)| Job { tenant, ..job.clone() }).collect::<Vec<_>>();
        let mut shared = Rig::new(kv_tokens, step_tokens, cache_seconds, 4);
        assert_eq!(tokens(shared.run(&jobs)), alone, "between {tenants} tenants");
        assert!(shared.metric("vllm:num_preemptions_total", "") > 0.0);
    }
}

#[test]
fn a_prompt_that_is_cached_whole_still_computes_its_last_page() {
    let mut rig = Rig::new(1_024, 256, 60, 0);
    let [first, second] = [(); 2].map(|()| rig.run(&[job(0..32, 5)]).remove(0));
    assert_eq!((first.1, second.1, first.0), (0, 16, second.0));
    assert_eq!(rig.metric("tacho_engine_prompt_tokens_computed_total", ""), 48.0);
}

#[test]
fn a_cached_prefix_is_its_tenant_s_alone_and_expires() {
    let mut rig = Rig::new(1_024, 256, 60, 0);
    let mut cached = |tenant, seconds_later| {
        rig.now += Duration::from_secs(seconds_later);
        rig.run(&[Job { tenant, ..job(0..50, 1) }])[0].1
    };
    assert_eq!(
        [
            cached("a", 0),
            cached("b", 0),
            cached("a", 50),
            cached("a", 50),
            cached("b", 0),
            cached("a", 70)
        ],
        [0, 0, 48, 48, 0, 0]
    );
    assert_eq!(rig.metric("tacho_engine_cache_expiries_total", ""), 9.0);
}

#[test]
fn the_end_of_the_longest_unused_prefix_is_evicted_first() {
    let mut rig = Rig::new(160, 256, 60, 0);
    let cached =
        [0..65, 100..165, 200..249, 100..165, 0..65].map(|prompt| rig.run(&[job(prompt, 1)])[0].1);
    assert_eq!(cached, [0, 0, 0, 64, 32]);
    assert!(rig.metric("tacho_engine_cache_evictions_total", "") >= 2.0);
}

#[test]
fn a_long_prompt_does_not_hold_up_those_that_are_decoding() {
    let mut rig = Rig::new(1_024, 32, 0, 0);
    let (decoding, _) = rig.add(&job(0..5, 100), 1_000);
    rig.step();
    let (prefilling, _) = rig.add(&job(0..300, 100), 1_000);
    (0..9).for_each(|_| assert!(rig.step()));
    assert_eq!(
        (decoding.len(), prefilling.len(), rig.metric("tacho_engine_steps_total", "mixed")),
        (10, 0, 9.0)
    );
}

#[test]
fn work_stops_at_the_next_step_for_a_client_that_left_or_does_not_read() {
    let mut rig = Rig::new(1_024, 32, 0, 0);
    let clients = [0..5, 0..300, 0..5].map(|prompt| rig.add(&job(prompt, 100), 1_000));
    assert!(rig.step() && rig.step());
    drop(clients);
    assert!(!rig.step());

    let (unread, group) = rig.add(&job(0..5, 100), 3);
    assert_eq!((0..).take_while(|_| rig.step()).count(), 4);
    assert_eq!(
        (unread.len(), group.failure.get(), rig.scheduler.pages.in_use()),
        (3, Some(&Failure::Unread), 0)
    );
}

#[test]
fn a_step_that_fails_ends_its_own_sequences_and_poisons_no_cache() {
    struct Broken;
    impl Forward for Broken {
        fn step(
            &mut self,
            _: &Batch,
        ) -> Result<Vec<tacho_kernels::Output<'_>>, tacho_kernels::Error> {
            panic!("on purpose")
        }
    }
    let mut rig = Rig::new(1_024, 256, 60, 0);
    let (_events, group) = rig.add(&job(0..50, 5), 9);
    rig.scheduler.step(&mut Broken, rig.now).unwrap();
    assert!(matches!(group.failure.get(), Some(Failure::Broken(_))));
    assert_eq!(rig.run(&[job(0..50, 5)]), Rig::new(1_024, 256, 60, 0).run(&[job(0..50, 5)]));
}

#[test]
fn a_tenant_with_every_slot_gives_one_up_at_the_next_step() {
    let mut rig = Rig::new(8_192, 64, 60, 0);
    let flood = rig.add_copies(&job_of("a", 5, 500), 20);
    assert!(rig.step() && rig.scheduler.running.len() == 8);
    assert_eq!(rig.steps_to_finish(&job_of("b", 5, 2)), 2);
    assert_eq!(rig.metric("vllm:num_preemptions_total", ""), 1.0);
    rig.step();
    let generated = flood[..9].iter().map(mpsc::Receiver::len).collect::<Vec<_>>();
    assert_eq!(generated, [4, 4, 4, 4, 4, 4, 4, 2, 0]);
}

#[test]
fn tenants_that_flood_settle_at_equal_shares() {
    let mut rig = Rig::new(8_192, 64, 60, 0);
    let floods = ["a", "b"].map(|tenant| {
        let flood = rig.add_copies(&job_of(tenant, 5, 500), 20);
        assert!((0..5).all(|_| rig.step()));
        flood
    });
    let generated =
        || floods.each_ref().map(|flood| flood.iter().map(mpsc::Receiver::len).sum::<usize>());
    let before = generated();
    assert!((0..50).all(|_| rig.step()));
    assert_eq!(generated(), before.map(|count| count + 200));
    assert_eq!(rig.metric("vllm:num_preemptions_total", ""), 4.0);
}

#[test]
fn a_long_prompt_shares_each_step_with_another_tenant_s() {
    let mut rig = Rig::new(8_192, 32, 0, 0);
    let _long = rig.add(&job_of("a", 1_000, 1), 9);
    rig.step();
    assert_eq!(rig.steps_to_finish(&job_of("b", 40, 1)), 3);
    // What the short prompt left of its half went to the long one.
    assert_eq!(rig.metric("tacho_engine_prompt_tokens_computed_total", ""), 4.0 * 32.0);
}

#[test]
fn a_prompt_that_fills_the_pages_takes_turns_with_another_tenant_and_still_ends() {
    for cache_seconds in [0, 60] {
        let mut rig = Rig::new(1_024, 32, cache_seconds, 0);
        let (long, _) = rig.add(&job_of("a", 1_010, 10), 99);
        rig.step();
        assert_eq!(rig.steps_to_finish(&job_of("b", 20, 2)), 7 + 2);
        // The other tenant never lets up.
        let _flood = rig.add_copies(&job_of("b", 20, 100), 100);
        assert!((0..300).any(|_| rig.step() && long.len() == 10), "it was starved");
    }
}

#[test]
fn more_tenants_than_slots_take_turns() {
    let mut rig = Rig::new(8_192, 64, 60, 0);
    let tenants = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"];
    let streams = tenants.map(|tenant| rig.add(&job_of(tenant, 5, 900), 1_000).0);
    assert!((0..150).all(|_| rig.step()));
    let generated = streams.each_ref().map(mpsc::Receiver::len);
    assert!(generated.iter().all(|count| (80..=120).contains(count)), "{generated:?}");
}

#[test]
fn the_choices_of_a_request_compute_its_prompt_once_beside_another_tenant() {
    let mut rig = Rig::new(8_192, 32, 60, 0);
    let jobs = [vec![job_of("a", 161, 3); 4], vec![job_of("b", 161, 3); 4]].concat();
    rig.run(&jobs);
    assert_eq!(rig.metric("tacho_engine_prompt_tokens_computed_total", ""), 2.0 * (161.0 + 3.0));
}

#[test]
fn tenants_that_come_and_go_over_a_shared_cache_get_their_own_output() {
    let mut random = fastrand::Rng::with_seed(11);
    let mut new_job = |_| {
        let tenant = ["a", "a", "a", "b", "c", "d"][random.usize(..6)];
        job_of(tenant, random.usize(1..330), random.usize(1..60))
    };
    let jobs = (0..40).map(&mut new_job).collect::<Vec<_>>();
    let alone = tokens(Rig::new(8_192, 256, 60, 0).run(&jobs));
    for (kv_tokens, step_tokens) in [(400, 8), (400, 100), (512, 33), (4_096, 16)] {
        let mut rig = Rig { shares_cache: true, ..Rig::new(kv_tokens, step_tokens, 60, 4) };
        let mut clients = Vec::new();
        for job in &jobs {
            clients.push(Some(rig.add(job, 1_000).0));
            for _ in 0..random.usize(..6) {
                rig.step();
            }
            if random.usize(..5) == 0 {
                let leaving = random.usize(..clients.len());
                clients[leaving] = None;
            }
        }
        rig.run(&[]);
        assert!(rig.metric("vllm:num_preemptions_total", "") > 0.0);
        for (client, expected) in clients.into_iter().zip(&alone) {
            let Some(mut client) = client else { continue };
            let events = std::iter::from_fn(|| client.try_recv().ok());
            let output = events.map(|event| (event.token, event.logprobs.unwrap().0));
            assert_eq!(&output.collect::<Vec<_>>(), expected);
        }
    }
}
