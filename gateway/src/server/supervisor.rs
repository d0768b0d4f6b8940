//! Tells systemd how the service stands. Without it, nothing happens.

pub(super) use sd_notify::NotifyState as State;

pub(super) fn notify_systemd(state: State<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("the service manager cannot be notified: {error}");
    }
}
