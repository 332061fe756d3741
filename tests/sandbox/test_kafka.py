from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition


async def test_committed_readers_skip_an_aborted_transaction(kafka, topic):
    producer = AIOKafkaProducer(bootstrap_servers=kafka.bootstrap, transactional_id=topic)
    async with producer:
        for text, end in [
            (b"first", producer.commit_transaction),
            (b"aborted", producer.abort_transaction),
            (b"last", producer.commit_transaction),
        ]:
            await producer.begin_transaction()
            await producer.send_and_wait(topic, text)
            await end()

    async with AIOKafkaConsumer(
        topic,
        bootstrap_servers=kafka.bootstrap,
        group_id=topic,
        isolation_level="read_committed",
        auto_offset_reset="earliest",
    ) as consumer:
        assert [(await consumer.getone()).value for _ in range(2)] == [b"first", b"last"]
        assert consumer.assignment() == {TopicPartition(topic, 0)}
