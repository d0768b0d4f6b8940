//! One program for every target, since each would take minutes to link. `TARGET` names it.

#![no_main]

use std::sync::LazyLock;
use std::{env, fs};

use tacho_gateway::fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("TARGET").unwrap_or_default();
    TARGETS.into_iter().find(|target| target.name == name).expect("TARGET names no target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        // libFuzzer's hook would abort at a panic of a library's that the engine catches.
        drop(std::panic::take_hook());
        for (number, seed) in (TARGET.seeds)().iter().enumerate() {
            let Ok(corpus) = env::var("CORPUS") else { break };
            fs::write(format!("{corpus}/seed-{number}"), seed).expect("CORPUS is a folder");
        }
    },
    |input: &[u8]| (TARGET.check)(input)
);
