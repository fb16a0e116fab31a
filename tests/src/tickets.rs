//! A job that labels support tickets with the simulator's language model.

use chunkline_simulator::{Behaviour, KEY, Simulator};

use crate::TestEnvironment;

/// The `output` of a job whose rows [`assert_labelled`] can check.
pub const LABEL_OUTPUT: &str = "output = { category = { type = 'text', enum = ['billing', 'bug', 'howto'] }, urgency = 'integer' }";

/// Starts the LLM simulator, and creates `tickets` with `ticket_count` distinct bodies of 20 to 80 bytes.
pub async fn start_llm_simulator(
    env: &mut TestEnvironment,
    ticket_count: u64,
    behaviour: Behaviour,
) -> Simulator {
    let format_row =
        |id: u64| format!("({id}, 'Ticket {id:06} says {}')", "x".repeat(id as usize * 7 % 61));
    let rows: Vec<_> = (1..=ticket_count).map(format_row).collect();
    env.execute_sql("CREATE TABLE tickets (id BIGINT PRIMARY KEY, body TEXT)").await;
    env.execute_sql(&format!("INSERT INTO tickets VALUES {}", rows.join(", "))).await;
    env.set_variable("CHUNKLINE_SECRET_LLM_KEY", KEY);
    Simulator::start(behaviour).await.unwrap()
}

/// Returns a job with the parameter `budget`, whose `llm` processor writes to `labels`.
pub fn build_labelling_job(
    simulator: &Simulator,
    provider: &str,
    api_settings: &str,
    llm_settings: &str,
) -> String {
    let auth = match provider {
        "anthropic" => "type = 'api_key', header = 'x-api-key', value = '${secrets.llm_key}'",
        _ => "type = 'bearer', token = '${secrets.llm_key}'",
    };
    format!(
        "[params]
         budget = {{ default = 5.0 }}

         [apis.model]
         base_url = '{}'
         auth = {{ {auth} }}
         {api_settings}

         [[steps]]
         name = 'label'
         skip_limit = 5
         source = {{ type = 'sql', table = 'tickets' }}
         sink = {{ type = 'sql', table = 'labels', mode = 'upsert', key = 'id' }}

         [[steps.processors]]
         type = 'llm'
         api = 'model'
         provider = '{provider}'
         model = 'simulated'
         system = 'Label this customer message.'
         prompt = '${{item.body}}'
         max_output_tokens = 50
         {llm_settings}",
        simulator.url()
    )
}

/// Asserts that `labels` has the model's output for exactly the tickets that match `condition`.
pub async fn assert_labelled(env: &TestEnvironment, condition: &str) {
    let category = "CASE length(body) % 3 WHEN 0 THEN 'billing' WHEN 1 THEN 'bug' ELSE 'howto' END";
    env.assert_same_rows(
        "SELECT id || ':' || category || ':' || urgency FROM labels",
        &format!(
            "SELECT id || ':' || {category} || ':' || length(body) FROM tickets WHERE {condition}"
        ),
    )
    .await;
}
