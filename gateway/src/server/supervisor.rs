//! Tells systemd how the service stands. Without it, nothing happens.

pub(super) use sd_notify::NotifyState as State;

pub(super) fn tell(state: State<'_>) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!("the service manager cannot be notified: {error}");
    }
}
