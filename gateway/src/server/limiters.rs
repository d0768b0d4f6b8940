//! The gateway's two listeners, and what of the configuration each follows.

use std::convert::Infallible;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use tacho_core::api::error::ApiError;
use tacho_core::meter::id::RequestId;
use tacho_store::wall_clock;
use tokio_rustls::TlsAcceptor;
use tower::{Layer, ServiceExt};
use tower_http::cors::CorsLayer;

use super::connection::App;
use super::limiter::{ConnectionLimiter, ListenerRules};
use super::tls::Certificates;
use super::{cors, listener, routes};
use crate::app::{Gateway, reload};
use crate::config::Config;
use crate::proxy;
use crate::telemetry::Refusal;

/// The admin listener has its own limit, so that an operator still gets in when the proxy is full.
const ADMIN_CONNECTIONS: usize = 256;

#[derive(Clone)]
pub(super) struct Limiters {
    pub proxy: Arc<ConnectionLimiter>,
    pub admin: Arc<ConnectionLimiter>,
    cors: Arc<ArcSwapOption<CorsLayer>>,
}

impl Limiters {
    pub fn new(gateway: &Arc<Gateway>, certificates: Certificates) -> Limiters {
        let config = &gateway.setup().config;
        let shared = gateway.clone();
        let note_refusal = move |error: &ApiError| {
            let id = RequestId::new(wall_clock::now(), rand::random());
            shared.telemetry.refuse(
                &Refusal {
                    id,
                    route: None,
                    key: None,
                    end_user: None,
                    model: None,
                    error,
                    waited: None,
                },
                &shared.store,
            );
        };
        Limiters {
            proxy: ConnectionLimiter::new(proxy_rules(config, certificates.proxy), note_refusal),
            admin: ConnectionLimiter::new(admin_rules(config, certificates.admin), |_| {}),
            cors: Arc::new(ArcSwapOption::from_pointee(cors::layer(&config.cors))),
        }
    }

    pub fn proxy_app(&self, gateway: &Arc<Gateway>) -> impl App + use<> {
        let shared = Arc::new((gateway.clone(), self.cors.clone()));
        tower::service_fn(move |request| {
            let gateway = shared.0.clone();
            let cors = shared.1.load_full();
            async move {
                let Some(cors) = cors else { return Ok(routes::serve(gateway, request).await) };
                Box::pin(cors.layer(bare_proxy_app(gateway)).oneshot(request)).await
            }
        })
    }
}

impl reload::Listeners for Limiters {
    type Prepared = Certificates;

    fn prepare(config: &Config) -> anyhow::Result<Certificates> {
        Certificates::read(config)
    }

    fn apply(&self, config: &Config, certificates: Certificates) {
        self.proxy.rules.store(proxy_rules(config, certificates.proxy).into());
        self.admin.rules.store(admin_rules(config, certificates.admin).into());
        self.cors.store(cors::layer(&config.cors).map(Arc::new));
    }
}

pub(super) fn bare_proxy_app(gateway: Arc<Gateway>) -> impl App<Body = proxy::Body> {
    tower::service_fn(move |request| {
        let gateway = gateway.clone();
        async move { Ok::<_, Infallible>(routes::serve(gateway, request).await) }
    })
}

fn proxy_rules(config: &Config, tls: Option<TlsAcceptor>) -> ListenerRules {
    ListenerRules {
        tls,
        connections: listener::most_connections(&config.limits),
        timeouts: config.timeouts,
    }
}

fn admin_rules(config: &Config, tls: Option<TlsAcceptor>) -> ListenerRules {
    ListenerRules { tls, connections: ADMIN_CONNECTIONS, timeouts: config.timeouts }
}
