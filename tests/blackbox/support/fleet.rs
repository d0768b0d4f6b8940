//! Several scripted upstreams behind one model.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::{Reply, Tacho, Upstream, Wire, finish, hello, role, text, usage};

/// Upstreams named `a`, `b` and so on, each with the keys given for it. `more` follows the table of the
/// model `chat`, which has them all.
pub fn fleet<const N: usize>(keys: [&str; N], more: &str) -> ([Upstream; N], Tacho) {
    let upstreams = keys.map(|_| Upstream::start());
    let tacho =
        Tacho::with_config(&fleet_config(upstreams.each_ref().map(Upstream::url), keys, more));
    (upstreams, tacho)
}

pub fn fleet_config<const N: usize>(urls: [String; N], keys: [&str; N], more: &str) -> String {
    let names = ('a'..).take(N).map(String::from).collect::<Vec<_>>();
    let table =
        |((name, url), keys)| format!("[[upstreams]]\nname = {name:?}\nurl = {url:?}\n{keys}\n");
    let tables = names.iter().zip(urls).zip(keys).map(table).collect::<String>();
    format!("{tables}[[models]]\nname = \"chat\"\nupstreams = {names:?}\n{more}\n")
}

/// Each as its upstream, its reason and, if it has one, its error.
pub fn attempts(tacho: &Tacho, reply: &Reply) -> Vec<String> {
    let receipt = tacho.admin.get(&format!("/admin/v1/requests/{}", reply.id())).json();
    let words = |attempt: &Value| {
        let words = ["upstream", "reason", "error"].map(|name| attempt[name].as_str());
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    };
    receipt["attempts"]
        .as_array()
        .unwrap_or_else(|| panic!("{receipt}"))
        .iter()
        .map(words)
        .collect()
}

/// Holds an upstream's replies until the test lets them go: one by one, or all when it is dropped.
pub struct Gate(Sender<()>);

impl Gate {
    pub fn before_output(upstream: &Upstream) -> Gate {
        Gate::between(upstream, |_| {}, hello)
    }

    pub fn within_output(upstream: &Upstream) -> Gate {
        Gate::between(
            upstream,
            |wire| _ = wire.events([role(), text("Hel")]),
            |wire| wire.events([text("lo"), finish(), usage(5, 2)]).done(),
        )
    }

    fn between(upstream: &Upstream, before: fn(&mut Wire), after: fn(&mut Wire)) -> Gate {
        let (sender, passes) = channel();
        let passes = Arc::new(Mutex::new(passes));
        upstream.answer(move |wire| {
            before(wire);
            let _ = passes.lock().unwrap().recv();
            after(wire);
        });
        Gate(sender)
    }

    pub fn pass_one(&self) {
        self.0.send(()).unwrap();
    }
}
