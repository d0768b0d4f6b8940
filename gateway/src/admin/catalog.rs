//! `/admin/v1/catalog`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tacho_core::api::error::{ApiError, Code};
use tacho_core::meter::time::Timestamp;
use tacho_core::pricing::PriceSource;
use tacho_core::routing::RoutedModel;

use super::error::AdminError;
use super::extract::{Input, Operator};
use super::reply::{JsonResult, run_to_completion};
use crate::app::Gateway;
use crate::app::catalog::{CatalogChanges, CatalogContents, UpdateError};
use crate::upstream::Target;

#[derive(Serialize, JsonSchema)]
pub(super) struct Catalog {
    /// Without a URL's query. Null if no catalogue is configured.
    source: Option<String>,
    /// When the source was last read.
    read_at: Option<Timestamp>,
    #[serde(flatten)]
    contents: CatalogContents,
    currency: String,
    /// Every model that is served, on each of its upstreams.
    models: Vec<ModelPrice>,
}

#[derive(Serialize, JsonSchema)]
struct ModelPrice {
    model: Arc<str>,
    upstream: Arc<str>,
    /// Null for no price.
    price_source: Option<PriceSource>,
    /// The key of its entry in the catalogue.
    catalog_model: Option<Arc<str>>,
    /// Each rate by a label such as `input (flex, above 272000)`.
    rates: BTreeMap<String, String>,
    context_window: Option<u64>,
    max_output_tokens: u32,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct UpdateFields {
    /// Shows what would change, and changes nothing.
    #[serde(default)]
    dry_run: bool,
}

pub(super) async fn read(State(gateway): State<Arc<Gateway>>) -> Json<Catalog> {
    let setup = gateway.setup();
    let loaded = setup.registry.catalog();
    Json(Catalog {
        source: setup.config.catalog.as_ref().map(|settings| settings.source.to_string()),
        read_at: loaded.as_ref().map(|loaded| loaded.version.read_at),
        contents: loaded.map(|loaded| CatalogContents::of(&loaded.catalog)).unwrap_or_default(),
        currency: gateway.currency.clone(),
        models: setup.registry.targets().iter().map(ModelPrice::of).collect(),
    })
}

pub(super) async fn update(
    State(gateway): State<Arc<Gateway>>,
    Operator(actor): Operator,
    Input(fields): Input<UpdateFields>,
) -> JsonResult<CatalogChanges> {
    run_to_completion(async move { Ok(Json(gateway.update_catalog(actor, fields.dry_run).await?)) })
        .await
}

impl ModelPrice {
    fn of(target: &Target) -> ModelPrice {
        let pricing = target.pricing();
        ModelPrice {
            model: target.model.config.name.clone(),
            upstream: target.upstream().name().clone(),
            price_source: pricing.card.as_ref().map(|card| card.source),
            catalog_model: pricing.entry.as_ref().map(|entry| entry.key.clone()),
            rates: pricing.rates(),
            context_window: target.model.context_at(target.index),
            max_output_tokens: target.model.max_output_tokens,
        }
    }
}

impl From<UpdateError> for AdminError {
    fn from(error: UpdateError) -> AdminError {
        match error {
            UpdateError::Store(error) => error.into(),
            refused => {
                let message =
                    format!("The update is refused, and the former prices stay: {refused}.");
                ApiError::new(Code::InvalidConfiguration, message).into()
            }
        }
    }
}
