use fastrand::Rng;
use jiff::Timestamp;

use super::*;

const TOKEN_UNITS: [Unit; 11] = [
    Unit::Input,
    Unit::CachedInput,
    Unit::CacheWrite,
    Unit::Output,
    Unit::CacheWrite1h,
    Unit::CacheWrite12h,
    Unit::Reasoning,
    Unit::AudioInput,
    Unit::AudioOutput,
    Unit::ImageInput,
    Unit::ImageOutput,
];

/// `rates` is written as `input=5 output=30`.
fn rule(above: Option<u64>, service_tier: Option<&str>, rates: &str) -> Rule {
    let rate = |pair: &str| {
        pair.split_once('=').map(|(unit, rate)| (unit.parse().unwrap(), rate.parse().unwrap()))
    };
    let when =
        Condition { above, service_tier: service_tier.map(Into::into), ..Condition::default() };
    Rule { when, rates: rates.split_whitespace().filter_map(rate).collect() }
}

fn card(rules: impl Into<Vec<Rule>>) -> RateCard {
    RateCard::new(PriceSource::Config, rules.into(), Default::default())
}

fn tiered() -> RateCard {
    card([
        rule(None, Some("flex"), "input=2.5 output=15"),
        rule(Some(272_000), None, "input=10 output=45"),
        rule(None, None, "input=5 cached_input=0.5 output=30"),
    ])
}

fn usage(quantities: &str) -> Quantities {
    let mut usage = Quantities::default();
    for (unit, quantity) in quantities.split_whitespace().filter_map(|pair| pair.split_once('=')) {
        usage[unit.parse().unwrap()] = Quantity::nearest(quantity.parse().unwrap());
    }
    usage
}

/// Each line as `unit quantity rate cost`, with `!` after one that is unpriced.
fn lines(card: &RateCard, quantities: &str, service_tier: Option<&str>) -> Vec<String> {
    let charge = Charge::new(card, &usage(quantities), &Terms { service_tier, ..Terms::default() });
    let written = |Line { unit, quantity, rate, cost, unpriced, .. }: &Line| {
        let rate = rate.map_or("none".into(), |rate| rate.to_string());
        format!("{unit} {quantity} {rate} {cost}{}", if *unpriced { "!" } else { "" })
    };
    charge.lines.iter().map(written).collect()
}

#[test]
fn a_long_prompt_reprices_the_whole_request() {
    assert_eq!(
        lines(&tiered(), "input=400000 output=2000", None),
        ["input 400000 10 4.00", "output 2000 45 0.09"]
    );
    assert_eq!(lines(&tiered(), "input=272000", None), ["input 272000 5 1.36"]);
    // Cached tokens count towards the size, and a rate that the tier leaves out stays.
    assert_eq!(
        lines(&tiered(), "input=272001 cached_input=272000", None),
        ["input 1 10 0.00001", "cached_input 272000 0.5 0.136"]
    );
}

#[test]
fn a_service_tier_has_its_own_rates_and_one_without_any_is_flagged() {
    let in_tier = |tier| lines(&tiered(), "input=100000", Some(tier));
    assert_eq!(in_tier("flex"), ["input 100000 2.5 0.25"]);
    assert_eq!(in_tier("default"), ["input 100000 5 0.50"]);
    assert_eq!(in_tier("priority"), ["input 100000 5 0.50!"]);
    assert_eq!(lines(&tiered(), "input=400000", Some("flex")), ["input 400000 10 4.00!"]);

    let mut rules = tiered().rules;
    rules.push(rule(Some(272_000), Some("flex"), "input=5"));
    assert_eq!(lines(&card(rules), "input=400000", Some("flex")), ["input 400000 5 2.00"]);
}

#[test]
fn a_long_lived_cache_write_costs_twice_the_input_for_claude_alone() {
    let mut card = card([rule(None, None, "input=4 cache_write=5 output=20")]);
    let written = "input=130000 cache_write=120000 cache_write_1h=100000";
    assert_eq!(lines(&card, written, None)[2], "cache_write_1h 100000 5 0.50");
    card.is_claude = true;
    assert_eq!(
        lines(&card, written, None),
        ["input 10000 4 0.04", "cache_write 20000 5 0.10", "cache_write_1h 100000 8 0.80"]
    );
}

#[test]
fn usage_without_a_rate_is_flagged_and_charged_at_the_nearest() {
    let used = "input=1000 audio_input=400 image_input=100 output=500 reasoning=200 audio_output=100 search=2";
    assert_eq!(
        lines(&tiered(), used, None),
        [
            "input 500 5 0.0025",
            "output 400 30 0.012",
            "audio_input 400 5 0.002!",
            "audio_output 100 30 0.003!",
            "image_input 100 5 0.0005",
            "search 2 none 0.00!",
        ]
    );
    assert_eq!(
        lines(&card([rule(None, None, "input=5")]), "output=1000", None),
        ["output 1000 5 0.005!"]
    );
}

#[test]
fn other_units_are_priced_singly_but_for_characters() {
    let card = card([rule(None, None, "second=0.0001 image=0.04 search=0.002 character=15")]);
    assert_eq!(
        lines(&card, "input=70 second=12.345 image=2 search=1 character=1000", None),
        [
            "second 12.345 0.0001 0.0012345",
            "image 2 0.04 0.08",
            "search 1 0.002 0.002",
            "character 1000 15 0.015"
        ]
    );
    assert_eq!(lines(&card, "input=70", None), ["input 70 none 0.00!"]);
}

#[test]
fn a_cost_is_rounded_once_and_cannot_overflow() {
    let tiny = card([rule(None, None, "input=0.0003 output=0.0003")]);
    assert_eq!(
        lines(&tiny, "input=1 output=1", None),
        ["input 1 0.0003 0.00", "output 1 0.0003 0.000000001"]
    );
    let dear = card([rule(None, None, "input=9000000000 output=9000000000 search=9000000000")]);
    let charge = Charge::new(&dear, &usage("input=4e12 output=4e12 search=4e9"), &Terms::default());
    assert_eq!(charge.cost.to_string(), "9000000000.00");
}

#[test]
fn each_unit_follows_the_one_that_it_is_part_of() {
    for unit in Unit::all() {
        assert!(unit.row().part_of < Some(unit), "{unit}");
        assert_eq!(unit.is_token(), TOKEN_UNITS.contains(&unit));
        assert_eq!(serde_json::to_value(unit).unwrap(), unit.to_string());
    }
}

fn random_card(random: &mut Rng) -> RateCard {
    let mut random_rule = |above, tier, must_have: &str| {
        let mut units: Vec<String> = must_have.split_whitespace().map(Into::into).collect();
        units.extend(
            TOKEN_UNITS
                .iter()
                .chain([&Unit::Search])
                .filter(|_| random.u8(..4) == 0)
                .map(Unit::to_string),
        );
        let rates = units.iter().map(|unit| {
            format!("{unit}={}.{:011} ", random.u8(..50), random.u64(..100_000_000_000))
        });
        rule(above, tier, &rates.collect::<String>())
    };
    let rules = vec![
        random_rule(None, None, "input output"),
        random_rule(Some(1_000), None, ""),
        random_rule(Some(5_000), None, ""),
        random_rule(None, Some("flex"), ""),
        random_rule(None, Some("priority"), ""),
        random_rule(Some(1_000), Some("priority"), ""),
    ];
    let multipliers = [("us".into(), "1.1".parse().unwrap())].into();
    RateCard { is_claude: random.bool(), ..RateCard::new(PriceSource::Config, rules, multipliers) }
}

#[test]
fn lines_count_everything_once_add_up_and_stay_under_the_ceiling() {
    let mut random = Rng::with_seed(19);
    for _ in 0..3_000 {
        let card = random_card(&mut random);
        let mut used = Quantities::default();
        for unit in TOKEN_UNITS {
            used[unit] = Quantity::whole(random.u32(..8_000) * u32::from(random.bool()));
        }
        used[Unit::Search] = Quantity::whole(random.u8(..4));
        let asked =
            [None, Some("auto"), Some("flex"), Some("priority"), Some("fast")][random.usize(..5)];
        let served = match asked {
            None | Some("auto") => [None, Some("priority")][random.usize(..2)],
            _ => asked.filter(|_| random.bool()),
        };
        let region = random.bool().then_some("us");
        let charge =
            Charge::new(&card, &used, &Terms { service_tier: served, region, ..Terms::default() });

        assert_eq!(
            charge.lines.iter().map(|line| line.cost.billionths()).sum::<i64>(),
            charge.cost.billionths()
        );
        for whole in [Unit::Input, Unit::Output, Unit::Search] {
            let within = charge
                .lines
                .iter()
                .filter(|line| line.unit.parse::<Unit>().unwrap().is_within(whole));
            assert_eq!(within.map(|line| line.quantity.0).sum::<i128>(), used[whole].0);
        }
        let options = PaidOptions {
            service_tier: asked.map(Into::into),
            region: region.map(Into::into),
            max_searches: 3,
            may_cache_for_long: true,
            has_media_input: true,
            has_media_output: true,
            ..PaidOptions::default()
        };
        let [input, output] = [Unit::Input, Unit::Output].map(|unit| (used[unit].0 / 1_000) as u64);
        let max_input = input + random.u64(..100);
        assert!(
            charge.cost
                <= card.ceiling(&options, max_input, Timestamp::default()).cost(max_input, output)
        );
    }
}

#[test]
fn a_ceiling_leaves_out_what_the_request_cannot_get() {
    let mut rules = tiered().rules;
    rules.push(rule(None, None, "audio_input=32 cache_write_1h=20"));
    rules.push(rule(None, Some("ultrafast"), "input=99"));
    let input = |options: PaidOptions, max_input| {
        card(rules.clone()).ceiling(&options, max_input, Timestamp::default()).input.to_string()
    };
    assert_eq!(input(PaidOptions::default(), 272_000), "5.00");
    assert_eq!(input(PaidOptions::default(), 272_001), "10.00");
    assert_eq!(
        input(PaidOptions { may_cache_for_long: true, ..PaidOptions::default() }, 1),
        "20.00"
    );
    assert_eq!(input(PaidOptions { has_media_input: true, ..PaidOptions::default() }, 1), "32.00");
    assert_eq!(
        input(PaidOptions { service_tier: Some("ultrafast".into()), ..PaidOptions::default() }, 1),
        "99.00"
    );
}

#[test]
fn rounded_amounts_add_up_to_their_rounded_sum() {
    let rounded = |currency, amounts: &[&str]| {
        let unit = MinorUnit::of(currency);
        let amounts: Vec<Sum> = amounts
            .iter()
            .map(|amount| serde_json::from_value((*amount).into()).unwrap())
            .collect();
        unit.apportion(&amounts).into_iter().map(|amount| unit.format(amount)).collect::<Vec<_>>()
    };
    assert_eq!(rounded("USD", &["0.004", "0.0041", "0.004"]), ["0.00", "0.01", "0.00"]);
    assert_eq!(rounded("USD", &["0.005"]), ["0.01"]);
    assert_eq!(rounded("USD", &["-0.005"]), ["-0.01"]);
    assert_eq!(rounded("JPY", &["10.6", "10.6", "-3.0"]), ["11", "10", "-3"]);
    assert_eq!(rounded("KWD", &["1.23449"]), ["1.234"]);

    let mut random = Rng::with_seed(20);
    for _ in 0..2_000 {
        let amounts: Vec<Sum> =
            (0..random.usize(..9)).map(|_| Sum(random.i128(-50_000_000..90_000_000))).collect();
        let cents = MinorUnit::of("EUR").apportion(&amounts);
        let total = |amounts: &[Sum]| amounts.iter().map(|amount| amount.0).sum::<i128>();
        assert!((total(&cents) - total(&amounts)).abs() <= 5_000_000);
        assert!(
            cents.iter().zip(&amounts).all(|(cents, exact)| cents.0 % 10_000_000 == 0
                && (cents.0 - exact.0).abs() < 10_000_000)
        );
    }
}
