//! The HTTP request of a call to an upstream: its path, its headers and its credentials.

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Uri};
use tacho_core::api::endpoint::{Protocol, Route};
use tacho_core::api::error::ApiError;
use tacho_core::api::headers::ANTHROPIC_VERSION;
use tacho_core::api::native::NativeRoute;

use super::{Upstream, UpstreamRequest};
use crate::net;
use crate::response::JSON;

pub struct Call {
    pub route: Route,
    /// The upstream's own route, if that is called in place of `route`.
    pub native_route: Option<NativeRoute>,
    pub content_type: HeaderValue,
    pub body: Vec<Bytes>,
}

impl Call {
    pub fn json(route: Route, body: Vec<Bytes>) -> Call {
        Call { route, native_route: None, content_type: JSON, body }
    }
}

impl Upstream {
    /// The protocols in which it serves the model that it calls `model`.
    pub fn protocols_for(&self, model: &str) -> &[Protocol] {
        let is_claude =
            self.config.sends_claude_messages && model.to_ascii_lowercase().contains("claude");
        if is_claude { &[Protocol::Messages] } else { &self.config.protocols }
    }

    /// Whether [`Upstream::request`] reads all of a body, and so takes time for a large one.
    pub fn reads_bodies(&self) -> bool {
        self.config.auth.is_some()
            || self.config.dialect.is_some_and(|dialect| dialect.claude.is_some())
    }

    /// `headers` are those of the client's that may pass.
    pub fn request(
        &self,
        mut call: Call,
        mut headers: HeaderMap,
    ) -> Result<UpstreamRequest, ApiError> {
        if call.route.protocol() == Protocol::Messages {
            headers.entry(ANTHROPIC_VERSION).or_insert(HeaderValue::from_static("2023-06-01"));
        }
        let target = match self.put_to_hosted_claude(&mut call, &mut headers)? {
            Some(target) => target,
            None => self.target_of(&call),
        };
        headers.insert(CONTENT_TYPE, call.content_type);
        self.request_to(Method::POST, target, headers, call.body)
    }

    pub(super) fn post_to(
        &self,
        target: Uri,
        body: Vec<Bytes>,
    ) -> Result<UpstreamRequest, ApiError> {
        self.request_to(Method::POST, target, HeaderMap::from_iter([(CONTENT_TYPE, JSON)]), body)
    }

    pub(super) fn request_to(
        &self,
        method: Method,
        target: Uri,
        mut headers: HeaderMap,
        body: Vec<Bytes>,
    ) -> Result<UpstreamRequest, ApiError> {
        for (name, value) in &self.credentials.load().headers {
            if name != ACCEPT || !headers.contains_key(ACCEPT) {
                headers.insert(name, value.clone());
            }
        }
        headers.entry(USER_AGENT).or_insert(HeaderValue::from_static(net::USER_AGENT));
        if self.config.protocols.contains(&Protocol::Messages) && method == Method::GET {
            headers.insert(ANTHROPIC_VERSION, HeaderValue::from_static("2023-06-01"));
        }
        self.authorize(&method, &target, &mut headers, &body)?;
        let mut request = http::Request::new(body.into());
        *request.method_mut() = method;
        *request.uri_mut() = target;
        *request.headers_mut() = headers;
        Ok(request)
    }

    fn target_of(&self, call: &Call) -> Uri {
        let endpoint = &self.config.endpoint;
        let own_path = || {
            let paths = self.known_dialect()?.own_paths;
            paths.iter().find(|(route, _)| *route == call.route).map(|(_, path)| *path)
        };
        match (call.native_route, call.route) {
            (Some(NativeRoute::Infill), _) => endpoint.native_target(Route::Infill.path()),
            (Some(NativeRoute::OllamaChat), _) => endpoint.native_target(Route::OllamaChat.path()),
            (Some(NativeRoute::OllamaGenerate), _) => {
                endpoint.native_target(Route::OllamaGenerate.path())
            }
            (Some(NativeRoute::Mistral), _) => endpoint.target(Route::Fim.suffix()),
            (None, Route::Tokenize) => endpoint.native_target(Route::Tokenize.path()),
            (None, route) if route.generates() => self.targets[route as usize].clone(),
            (None, route) => match own_path() {
                // whisper.cpp is often started with OpenAI's path in place of its own, which the URL then ends in.
                Some(_) if endpoint.base_path().ends_with(Route::Transcriptions.suffix()) => {
                    endpoint.target("")
                }
                Some(path) => endpoint.native_target(path),
                None => self.targets[route as usize].clone(),
            },
        }
    }
}
