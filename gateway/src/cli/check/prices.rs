//! What `tacho check` says of prices.

use tacho_core::meter::bill::Bill;
use tacho_core::meter::receipt::Tokens;
use tacho_core::pricing::{Price, PriceSource, RateCard, Unit};
use tacho_store::wall_clock;

use crate::app::catalog::Update;
use crate::cli::print_line;
use crate::config::LITELLM_CATALOG;
use crate::config::{CatalogSource, Config};
use crate::upstream::{Model, ModelRegistry, Target};

/// Reads the catalogue, so that the models are shown with its prices. Tells whether that was done, or there is none.
pub(super) async fn load_catalog(
    config: &Config,
    registry: &ModelRegistry,
    may_fetch: bool,
) -> anyhow::Result<bool> {
    let Some(settings) = &config.catalog else { return Ok(true) };
    if matches!(settings.source, CatalogSource::Url(_)) && !may_fetch {
        return Ok(false);
    }
    let contents = Update::read(settings, registry, None).await?.preview(registry).contents;
    for (key, reason) in &contents.skipped_entries {
        eprintln!("warning: the catalogue's entry `{key}` is skipped: {reason}");
    }
    Ok(true)
}

/// A model with its defaults filled in.
pub(super) fn describe(model: &Model, currency: &str) -> String {
    let mut text =
        format!("  {} (max_output_tokens {})", model.config.name, model.max_output_tokens);
    for ((target, upstream), pricing) in
        model.config.targets.iter().zip(&model.upstreams).zip(&model.pricing)
    {
        let price =
            pricing.card.as_ref().map_or("no price".into(), |card| describe_card(card, currency));
        text += &format!("\n    {} as {}: {price}", upstream.name(), target.upstream_model);
    }
    text
}

fn describe_card(card: &RateCard, currency: &str) -> String {
    let plain = Bill::of_tokens(Tokens::default(), Some(card), wall_clock::now()).charge;
    let Price { input, cached_input, output, .. } =
        plain.map(|charge| charge.price).unwrap_or_default();
    let source = if card.source == PriceSource::Catalog { ", from the catalogue" } else { "" };
    let others = card
        .listing()
        .into_iter()
        .filter(|(label, _)| !["input", "cached_input", "output"].contains(&&**label));
    let others: String = others.map(|(label, rate)| format!("\n      {label}: {rate}")).collect();
    if !card.has_rate_for(Unit::Input) {
        return format!("no rate for tokens{source}{others}");
    }
    format!(
        "{input} in, {cached_input} cached, {output} out ({currency} per million){source}{others}"
    )
}

/// A configured price with no rate for tokens is meant so.
fn lacks_price(target: &Target) -> bool {
    let card = target.pricing().card.as_ref();
    let units = [Unit::Input, Unit::Second, Unit::Character, Unit::Image];
    card.is_none_or(|card| {
        card.source == PriceSource::Catalog
            && !units.into_iter().any(|unit| card.has_rate_for(unit))
    })
}

/// Lists the hosted models that have no price, and says how to give them one.
pub(super) fn report_unpriced(config: &Config, registry: &ModelRegistry, has_read_catalog: bool) {
    let unpriced = registry
        .targets()
        .into_iter()
        .filter(|target| target.upstream().is_hosted() && lacks_price(target))
        // The catalogue prices each name that a pattern passes on.
        .filter(|target| target.config().catalog_pattern().is_none() || config.catalog.is_none());
    let mut names: Vec<String> = unpriced
        .map(|target| format!("{} on {}", target.model.config.name, target.upstream().name()))
        .collect();
    let listing = registry
        .upstreams
        .iter()
        .filter(|upstream| upstream.is_hosted() && upstream.config.discover_models);
    if config.catalog.is_none() {
        names.extend(listing.map(|upstream| format!("every model that {} lists", upstream.name())));
    }
    if names.is_empty() {
        return;
    }
    let remedy = match &config.catalog {
        Some(_) if !has_read_catalog => "The catalogue may have them. It is at a URL, so only `tacho check --probe` reads it.".into(),
        Some(_) => "The catalogue lacks them. Run `tacho catalog update` once its source has them, or set the upstream's `catalog_provider`, or the model's `catalog_model` or `price`.".into(),
        None => format!(
            "Give each a `price`, or add these lines and run `tacho reload`. From then on, `tacho catalog update` gets new prices.\n  [catalog]\n  source = \"{LITELLM_CATALOG}\""
        ),
    };
    print_line(format_args!(
        "\nHosted models with no price, whose cost is unknown and which cost budgets refuse:\n  {}\n{remedy}",
        names.join("\n  ")
    ));
}
