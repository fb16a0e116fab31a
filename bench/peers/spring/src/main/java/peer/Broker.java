package peer;

import java.io.Serializable;
import java.net.URI;
import java.util.concurrent.Executors;
import org.springframework.amqp.AmqpException;
import org.springframework.amqp.core.QueueBuilder;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory;
import org.springframework.amqp.rabbit.connection.CachingConnectionFactory.ConfirmType;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.core.RabbitAdmin;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.amqp.rabbit.listener.DirectMessageListenerContainer;
import org.springframework.amqp.support.converter.SimpleMessageConverter;
import org.springframework.integration.core.MessagingTemplate;
import org.springframework.stereotype.Component;
import org.springframework.util.function.ThrowingConsumer;

/** Quorum queues, persistent messages, and a confirm for each. */
@Component
class Broker implements AutoCloseable {
  enum Queue {
    CHUNKS,
    REPLIES,
    PARTITIONS,
    WEATHER;

    final String address = System.getenv("PEER_NAME") + "." + name().toLowerCase();
  }

  private final CachingConnectionFactory connections =
      new CachingConnectionFactory(URI.create(System.getenv("CHUNKLINE_BROKER_URL")));
  private final SimpleMessageConverter converter = new SimpleMessageConverter();
  private final RabbitTemplate rabbit = new RabbitTemplate(connections);

  Broker() {
    connections.setPublisherConfirmType(ConfirmType.CORRELATED);
    // Listeners run on these threads, and would otherwise delay confirms.
    connections.setExecutor(Executors.newCachedThreadPool(Thread.ofPlatform().daemon().factory()));
    // Workers are suspended between jobs.
    connections.setRequestedHeartBeat(0);
    converter.addAllowedListPatterns("peer.*", "org.springframework.batch.*", "java.*");
  }

  void declare(Queue queue) {
    new RabbitAdmin(connections).declareQueue(QueueBuilder.durable(queue.address).quorum().build());
  }

  void purge(Queue queue) {
    new RabbitAdmin(connections).purgeQueue(queue.address);
  }

  void send(Queue queue, Object payload) {
    var correlation = new CorrelationData();
    rabbit.convertAndSend("", queue.address, payload, correlation);
    if (!correlation.getFuture().join().ack()) {
      throw new AmqpException("the broker rejected a message for " + queue);
    }
  }

  MessagingTemplate createTemplate(Queue queue) {
    return new MessagingTemplate(
        (message, _) -> {
          send(queue, message.getPayload());
          return true;
        });
  }

  /** Handles one message at a time, and acknowledges it when the handler has returned. */
  @SuppressWarnings("unchecked")
  <T extends Serializable> DirectMessageListenerContainer listen(
      Queue queue, int prefetch, ThrowingConsumer<T> handler) {
    var listener = new DirectMessageListenerContainer(connections);
    listener.setQueueNames(queue.address);
    listener.setPrefetchCount(prefetch);
    listener.setMessageListener(message -> handler.accept((T) converter.fromMessage(message)));
    listener.start();
    return listener;
  }

  @Override
  public void close() {
    connections.destroy();
  }
}
