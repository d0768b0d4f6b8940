//! Asks an upstream what engine it is, which models it has, and how much it can take.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::Value;

use super::Upstream;
use crate::config::is_valid_name;
use crate::protocol::api_error::{ApiError, Code};
use crate::protocol::dialect::{COMPATIBLE, ContextSource, Dialect, ListedModel, OLLAMA};

const MAX_MODELS: usize = 1024;

#[derive(Default)]
pub(super) struct Surveyor {
    latest: ArcSwapOption<Survey>,
    /// Held while asking, so that many requests share one question.
    asking: tokio::sync::Mutex<()>,
    detected: Mutex<Option<&'static Dialect>>,
    in_doubt: AtomicBool,
    /// The last list that the upstream gave. Its models stay known while it is down.
    models: ArcSwapOption<Vec<ListedModel>>,
    list_changed: AtomicBool,
    props: Mutex<Props>,
}

/// What llama.cpp is running with.
#[derive(Clone, Copy, Default)]
struct Props {
    slots: Option<u32>,
    context: Option<u64>,
}

pub struct Survey {
    finished_at: Instant,
    /// Why the upstream gave no list of models.
    pub problem: Option<ApiError>,
}

impl Surveyor {
    pub fn slots(&self) -> Option<u32> {
        self.props.lock().slots
    }

    pub fn doubt(&self) {
        self.in_doubt.store(true, Ordering::Relaxed);
    }
}

impl Survey {
    fn connection_failure(&self) -> Option<&ApiError> {
        self.problem.as_ref().filter(|error| error.code.is_lack_of_connection())
    }

    /// Whether the upstream may well have models that it could not tell of.
    pub fn is_inconclusive(&self) -> bool {
        self.problem.as_ref().is_some_and(|error| error.code != Code::UpstreamRefused)
    }
}

impl Upstream {
    /// The dialect, unless the upstream must be asked first. One that has been asked and gave nothing
    /// away is `compatible`, while it is asked again in the background.
    pub fn known_dialect(&self) -> Option<&'static Dialect> {
        let surveyor = &self.surveyor;
        let was_asked =
            || surveyor.latest.load().is_some() && !surveyor.in_doubt.load(Ordering::Relaxed);
        self.config.dialect.or_else(|| was_asked().then(|| self.likeliest_dialect()))
    }

    /// Asks the upstream, unless it is known. It fails only if no connection can be made.
    pub async fn dialect(&self) -> Result<&'static Dialect, ApiError> {
        if let Some(known) = self.known_dialect() {
            return Ok(known);
        }
        let survey =
            tokio::time::timeout(self.config.timeouts.queue, self.survey(Duration::MAX)).await;
        match survey.as_ref().ok().and_then(|survey| survey.connection_failure()) {
            Some(error) => Err(error.clone()),
            None => Ok(self.likeliest_dialect()),
        }
    }

    fn likeliest_dialect(&self) -> &'static Dialect {
        self.surveyor.detected.lock().unwrap_or(&COMPATIBLE)
    }

    pub fn listed_models(&self) -> Arc<Vec<ListedModel>> {
        self.surveyor.models.load_full().unwrap_or_default()
    }

    /// A hosted API is asked only what the configuration leaves open.
    pub(super) fn is_surveyed(&self) -> bool {
        self.config.discover_models || self.config.dialect.is_none() || !self.config.external
    }

    /// What the engine has said of a model's context.
    pub fn context_of(&self, model: &str) -> Option<u64> {
        let listed = || self.listed_models().iter().find(|it| it.id == model)?.context_window;
        self.surveyor.props.lock().context.or_else(listed)
    }

    /// Whether [`Upstream::listed_models`] has changed since this was last asked.
    pub(super) fn take_list_change(&self) -> bool {
        self.surveyor.list_changed.swap(false, Ordering::Acquire)
    }

    pub fn latest_survey(&self) -> Option<Arc<Survey>> {
        self.surveyor.latest.load_full()
    }

    /// The result of a survey no older than `max_age`. An upstream that was down is always asked again.
    pub async fn survey(&self, max_age: Duration) -> Arc<Survey> {
        let surveyor = &self.surveyor;
        let wanted_at = Instant::now();
        let _asking = surveyor.asking.lock().await;
        let is_recent = |survey: &Arc<Survey>| {
            let in_doubt = surveyor.in_doubt.load(Ordering::Relaxed);
            survey.finished_at >= wanted_at || (survey.finished_at.elapsed() < max_age && !in_doubt)
        };
        if let Some(survey) = self.latest_survey().filter(is_recent) {
            return survey;
        }
        let problem = self.ask().await.err();
        let survey = Arc::new(Survey { finished_at: Instant::now(), problem });
        surveyor.in_doubt.store(survey.connection_failure().is_some(), Ordering::Relaxed);
        surveyor.latest.store(Some(survey.clone()));
        survey
    }

    async fn ask(&self) -> Result<(), ApiError> {
        let silence =
            || self.error(Code::UpstreamError, "gave no answer when asked for its models");
        let list = self.fetch(self.config.endpoint.target("/models")).await?.ok_or_else(silence)?;
        let entries = [&list.body["data"], &list.body].into_iter().find_map(Value::as_array);
        let models = entries.into_iter().flatten().filter_map(ListedModel::read);
        let models: Vec<_> =
            models.filter(|model| is_valid_name(&model.id)).take(MAX_MODELS).collect();

        let is_passing_trouble =
            list.status.is_server_error() || list.status == StatusCode::TOO_MANY_REQUESTS;
        if self.config.dialect.is_none() {
            let dialect = match Dialect::of_model_list(&list.headers, &models) {
                // A refusal may come from a proxy in front, so it overturns no earlier finding.
                None if !list.status.is_success() => None,
                None if self.answers_like_ollama().await => Some(&OLLAMA),
                known => known.or(Some(&COMPATIBLE)),
            };
            let mut detected = self.surveyor.detected.lock();
            *detected = dialect.or(*detected);
        }
        if !list.status.is_success() || list.body.is_null() {
            let code = if is_passing_trouble { Code::UpstreamError } else { Code::UpstreamRefused };
            let answer = if list.status.is_success() {
                "something other than JSON"
            } else {
                list.status.as_str()
            };
            return Err(
                self.error(code, format_args!("answered {answer} when asked for its models"))
            );
        }
        self.ask_for_props().await;
        if *self.listed_models() != models {
            self.surveyor.models.store(Some(Arc::new(models)));
            self.surveyor.list_changed.store(true, Ordering::Release);
        }
        Ok(())
    }

    async fn ask_for_props(&self) {
        let dialect = self.config.dialect.unwrap_or_else(|| self.likeliest_dialect());
        let json = match dialect.context_source {
            ContextSource::Props => self.fetch_native("/props").await,
            _ => Some(Value::Null),
        };
        // In front of several models, llama.cpp gives zeros.
        let positive = |value: &Value| value.as_u64().filter(|&it| it > 0);
        if let Some(json) = json {
            *self.surveyor.props.lock() = Props {
                slots: positive(&json["total_slots"]).and_then(|it| it.try_into().ok()),
                context: positive(&json["default_generation_settings"]["n_ctx"]),
            };
        }
    }

    /// Ollama's list gives it away only while it has a model from its own library.
    async fn answers_like_ollama(&self) -> bool {
        self.fetch_native("/api/version").await.is_some_and(|answer| answer["version"].is_string())
    }
}
