//! Client certificates and private certificate authorities.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::serve::Listener;
use axum::{Json, Router};
use chunkline_tests::scoring::{SECRET_VARIABLE, build_tables_sql};
use chunkline_tests::{TestEnvironment, on_each, wait_until};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;

use super::{build_job, format_oauth2, read_file, run_openssl};

on_each!([sqlite = Sqlite + Memory]:
    mutual_tls_needs_both_certificates_and_combines_with_oauth2,
    a_rotated_certificate_is_read_again,
);

const TLS: &str = "tls = { client_certificate = '${secrets.certificate}', client_key = '${secrets.private_key}', \
    ca_certificate = '${secrets.ca}' }";

/// The client certificate of each accepted connection.
type PeerCertificates = Arc<Mutex<Vec<CertificateDer<'static>>>>;

struct TlsListener {
    listener: TcpListener,
    acceptor: TlsAcceptor,
    peer_certificates: PeerCertificates,
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            let (stream, address) = self.listener.accept().await.unwrap();
            if let Ok(stream) = self.acceptor.accept(stream).await {
                let certificate = stream.get_ref().1.peer_certificates().unwrap()[0].clone();
                self.peer_certificates.lock().unwrap().push(certificate);
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.listener.local_addr()
    }
}

/// Writes `NAME.pem` and `NAME.key`. The certificate is self-signed unless `options` names a CA.
fn create_certificate(env: &TestEnvironment, name: &str, options: &str) {
    let arguments = format!(
        "req -config /dev/null -x509 -days 1 -noenc -newkey ec -pkeyopt group:P-256 \
         -keyout {name}.key -out {name}.pem -subj /CN={name} {options}"
    );
    run_openssl(env, &arguments);
}

fn create_signed_certificate(env: &TestEnvironment, name: &str) {
    create_certificate(env, name, "-CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1");
}

fn read_certificate(env: &TestEnvironment, name: &str) -> CertificateDer<'static> {
    CertificateDer::from_pem_file(env.directory().join(format!("{name}.pem"))).unwrap()
}

/// Creates a CA and the certificate `client`, sets the secrets of [`TLS`], and serves `router` to clients with a
/// certificate from that CA.
async fn start_tls_server(env: &mut TestEnvironment, router: Router) -> (String, PeerCertificates) {
    create_certificate(env, "ca", "-addext basicConstraints=critical,CA:TRUE");
    create_signed_certificate(env, "server");
    create_signed_certificate(env, "client");
    for (name, file) in
        [("CERTIFICATE", "client.pem"), ("PRIVATE_KEY", "client.key"), ("CA", "ca.pem")]
    {
        env.set_variable(&format!("CHUNKLINE_SECRET_{name}_FILE"), file);
    }

    let (mut roots, provider) = (RootCertStore::empty(), Arc::new(aws_lc_rs::default_provider()));
    roots.add(read_certificate(env, "ca")).unwrap();
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let key = PrivateKeyDer::from_pem_file(env.directory().join("server.key")).unwrap();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(vec![read_certificate(env, "server")], key)
        .unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, peer_certificates) =
        (format!("https://{}", listener.local_addr().unwrap()), Arc::default());
    let listener = TlsListener {
        listener,
        acceptor: Arc::new(config).into(),
        peer_certificates: Arc::clone(&peer_certificates),
    };
    tokio::spawn(axum::serve(listener, router).into_future());
    (url, peer_certificates)
}

async fn mutual_tls_needs_both_certificates_and_combines_with_oauth2(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(3)).await;
    env.set_variable(SECRET_VARIABLE, "client-secret");
    let respond = async |headers: HeaderMap| {
        Json(json!({ "name": headers["authorization"] == "Bearer issued-token", "score": 1 }))
    };
    let router = Router::new()
        .route("/oauth/token", post(async || Json(json!({ "access_token": "issued-token" }))))
        .route("/score/{id}", get(respond));
    let (url, peer_certificates) = start_tls_server(&mut env, router).await;
    create_certificate(&env, "stranger", "-addext basicConstraints=CA:FALSE");
    let untrusted_pem = read_file(&env, "stranger.pem") + &read_file(&env, "stranger.key");
    env.set_variable("CHUNKLINE_SECRET_STRANGER", &untrusted_pem);

    for (tls, exit_code, error_code) in [
        (&*TLS.replace("secrets.private_key", "secrets.stranger"), 2, "api_auth_invalid"),
        (&TLS.replace("ca_certificate = '${secrets.ca}'", ""), 1, "api_certificate_invalid"),
        ("tls = { ca_certificate = '${secrets.ca}' }", 1, "api_client_certificate_denied"),
        (
            "tls = { ca_certificate = '${secrets.ca}', client_certificate = '${secrets.stranger}' }",
            1,
            "api_client_certificate_denied",
        ),
    ] {
        env.write_job(&build_job(&url, tls));
        env.run_job(&[]).await.assert_exit_code(exit_code).assert_error_code(error_code);
    }
    assert!(peer_certificates.lock().unwrap().is_empty());

    env.write_job(&build_job(&url, &format!("{TLS}\n{}", format_oauth2(&url, ""))));
    env.run_job(&[]).await.assert_exit_code(0);
    assert_eq!(env.fetch_texts("SELECT name FROM scores").await, ["true"; 3]);
    assert_eq!(peer_certificates.lock().unwrap()[0], read_certificate(&env, "client"));
}

async fn a_rotated_certificate_is_read_again(mut env: TestEnvironment) {
    env.execute_sql(&build_tables_sql(20)).await;
    // The outage lasts until the new certificate is in use.
    let status = Arc::new(Mutex::new(StatusCode::SERVICE_UNAVAILABLE));
    let current_status = status.clone();
    let respond =
        async move || (*current_status.lock().unwrap(), Json(json!({ "name": "n", "score": 1 })));
    let (url, peer_certificates) =
        start_tls_server(&mut env, Router::new().fallback(respond)).await;
    env.write_job(&build_job(&url, TLS));
    let producer = env.start_run(&[]);
    wait_until("a client has connected", async || !peer_certificates.lock().unwrap().is_empty())
        .await;

    create_signed_certificate(&env, "renewed");
    env.write_file("client.pem", read_file(&env, "renewed.pem"));
    producer.wait_for_log("keeping the previous credentials").await;
    env.write_file("client.key", read_file(&env, "renewed.key"));
    let renewed_certificate = read_certificate(&env, "renewed");
    wait_until("the new certificate is used", async || {
        peer_certificates.lock().unwrap().contains(&renewed_certificate)
    })
    .await;
    *status.lock().unwrap() = StatusCode::OK;
    producer.wait_for_exit().await.assert_exit_code(0).assert_item_counts([20, 0, 0]);
}
