//! The gateway's two listeners, and what of the configuration each follows.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::SystemTime;

use arc_swap::ArcSwapOption;
use tacho_core::api::error::ApiError;
use tacho_core::meter::id::RequestId;
use tower::{Layer, ServiceExt};
use tower_http::cors::CorsLayer;

use super::connection::App;
use super::limiter::{ConnectionLimiter, Rules};
use super::tls::Certificates;
use super::{cors, listener};
use crate::config::Config;
use crate::proxy::{self, Gateway};
use crate::telemetry::Refusal;

/// It has its own limit, so that an operator still gets in when the proxy is full.
const ADMIN_CONNECTIONS: usize = 256;

#[derive(Clone)]
pub(super) struct Limiters {
    pub proxy: Arc<ConnectionLimiter>,
    pub admin: Arc<ConnectionLimiter>,
    cors: Arc<ArcSwapOption<CorsLayer>>,
}

impl Limiters {
    pub fn new(gateway: &Arc<Gateway>, certificates: Certificates) -> Limiters {
        let (config, shared) = (&gateway.setup().config, gateway.clone());
        let note_refusal = move |error: &ApiError| {
            let id = RequestId::new(SystemTime::now().into(), rand::random());
            shared.telemetry.refuse(&Refusal { id, route: None, key: None, error });
        };
        let [proxy, admin] = rules(config, certificates);
        Limiters {
            proxy: ConnectionLimiter::new(proxy, note_refusal),
            admin: ConnectionLimiter::new(admin, |_| {}),
            cors: Arc::new(ArcSwapOption::from_pointee(cors::layer(&config.cors))),
        }
    }

    pub fn set_rules(&self, config: &Config, certificates: Certificates) {
        for (limiter, rules) in
            [&self.proxy, &self.admin].into_iter().zip(rules(config, certificates))
        {
            limiter.rules.store(rules.into());
        }
        self.cors.store(cors::layer(&config.cors).map(Arc::new));
    }

    pub fn proxy_app(&self, gateway: &Arc<Gateway>) -> impl App + use<> {
        let shared = Arc::new((gateway.clone(), self.cors.clone()));
        tower::service_fn(move |request| {
            let (gateway, cors) = (shared.0.clone(), shared.1.load_full());
            async move {
                let Some(cors) = cors else { return Ok(proxy::serve(gateway, request).await) };
                Box::pin(cors.layer(bare_proxy_app(gateway)).oneshot(request)).await
            }
        })
    }
}

pub(super) fn bare_proxy_app(gateway: Arc<Gateway>) -> impl App<Body = proxy::Body> {
    tower::service_fn(move |request| {
        let gateway = gateway.clone();
        async move { Ok::<_, Infallible>(proxy::serve(gateway, request).await) }
    })
}

fn rules(config: &Config, Certificates { proxy, admin }: Certificates) -> [Rules; 2] {
    let connections = listener::most_connections(&config.limits);
    [(proxy, connections), (admin, ADMIN_CONNECTIONS)].map(|(tls, connections)| Rules {
        tls,
        connections,
        timeouts: config.timeouts,
    })
}
